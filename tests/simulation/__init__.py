"""A deterministic simulator: the production machines, journal and checkpoints under faults."""
