"""Fetches, splits and validates patch input, for `kxlab.source.series`."""
