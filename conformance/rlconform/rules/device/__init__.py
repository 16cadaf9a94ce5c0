"""The choice of a device, and what computing on one may change."""
