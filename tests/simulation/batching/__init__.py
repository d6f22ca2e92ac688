"""The workload of batches: their clients, their side of the gateway, and their invariants."""
