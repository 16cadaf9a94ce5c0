"""Selecting cases and running them, the workers' processes, lists of known deviations, and the base of `--against`."""
