"""A run's directory: its lock, its manifest, and the rules for resuming."""
