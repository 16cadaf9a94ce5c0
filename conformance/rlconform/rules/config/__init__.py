"""Config keys, by every route."""
