"""Prevents a closed standard stream from changing a command's result or exit status."""

import os
import sys


def reopen_closed_streams() -> None:
    """Connect closed streams to /dev/null, so that no later file reuses their descriptors."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            # open() returns the lowest free descriptor, which is this stream's.
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="backslashreplace"))


def discard_unwritable_output() -> None:
    """Python replaces the exit status with 120 if its own last flush fails."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
