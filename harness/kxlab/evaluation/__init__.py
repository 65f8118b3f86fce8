"""Computes findings and verdicts from recorded results alone."""
