"""Imports commits and work trees from a git repository, which is only read."""
