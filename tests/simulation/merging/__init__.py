"""The simulator with merges: a model of git, its workload, and the invariants of merging."""
