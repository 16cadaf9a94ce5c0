"""The inputs that several areas use."""
