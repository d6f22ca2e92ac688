"""The merge queue: one pure machine for each repository and target branch."""
