"""Generates, mutates, encodes and prints programs of system calls."""
