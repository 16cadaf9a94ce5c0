"""The choice of a device."""
