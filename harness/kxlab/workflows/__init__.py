"""Tasks around the pipeline: bisection, timing, interactive guests and host diagnosis."""
