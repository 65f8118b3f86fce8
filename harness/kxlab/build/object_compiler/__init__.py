"""Compiles single objects in a prepared output directory, without linking a kernel."""
