"""The checks. Each is one module or package, and one line in `registry`."""
