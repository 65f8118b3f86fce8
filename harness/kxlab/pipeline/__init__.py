"""The one entry point: plans a request, runs its targets and evaluates the result."""
