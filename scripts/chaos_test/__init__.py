"""A chaos test: real clients, agents and faults, audited independently of corral's own state."""
