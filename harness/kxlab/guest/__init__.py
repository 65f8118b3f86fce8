"""Boots kernels and records each guest's console output and execution trace."""
