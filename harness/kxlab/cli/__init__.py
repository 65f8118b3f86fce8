"""The command line. Commands import their implementation lazily, to minimize start-up time."""
