"""Token streams and their masks."""
