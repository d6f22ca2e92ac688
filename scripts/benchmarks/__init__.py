"""scripts/bench: compares corral with its peers in one run. cases.py lists the rows."""
