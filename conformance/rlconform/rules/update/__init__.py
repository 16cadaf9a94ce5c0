"""One update through the real engine."""
