"""Generated programs as a service of the context: running them, and directing them at a change."""
