"""Capturing what a launch script would start."""
