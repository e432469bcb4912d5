"""The commands of `python -m structdrop`. Each has a `run` that returns the exit status."""
