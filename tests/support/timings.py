"""Generates the facts that a timed guest prints, from given values."""

import zlib


def create_timing_facts(name="switch", **figures):
    """Add checksums as rootfs/guest/timed.c does. Underscores in `figures` keys become dashes."""
    facts = {f"timed.{name}.{key.replace('_', '-')}": value for key, value in figures.items()}
    return {k: f"{v} {zlib.crc32(f'{k} {v}'.encode()):08x}" for k, v in facts.items()}


def create_timing_sample(time, **counters):
    return create_timing_facts(unit="switch", scale="ns", time=time, **counters)
