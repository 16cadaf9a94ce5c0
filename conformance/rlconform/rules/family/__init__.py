"""The choice of a token builder."""
