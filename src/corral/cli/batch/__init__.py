"""The signal handling and the output of `corral batch`."""
