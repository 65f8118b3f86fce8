"""Derives sizes, counts, code differences and coverage from builds and boots."""
