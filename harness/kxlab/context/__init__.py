"""What checks share: the machine's resources, and a target's builds, boots and coverage."""
