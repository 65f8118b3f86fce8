"""The pull-request gate: all the logic that a CI file would otherwise hold."""
