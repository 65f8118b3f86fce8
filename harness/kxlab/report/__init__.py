"""Renders a result, from result.json alone."""
