"""With --merges: clients that merge, and the audit of the target branch."""
