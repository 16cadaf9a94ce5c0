"""From a response to its score."""
