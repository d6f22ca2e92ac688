"""With --batches: clients that submit batches, and the audit of their tasks."""
