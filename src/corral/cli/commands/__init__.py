"""The commands, grouped by what they act on. `corral.cli.app` lists them."""
