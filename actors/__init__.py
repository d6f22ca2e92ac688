"""Who says it: the runtime, and one package for each actor."""
