"""Tiny models and tasks that need no download: `python -m rlref.toy [TASK] [key=value ...]`."""
