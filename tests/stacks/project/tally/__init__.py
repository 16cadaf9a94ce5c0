"""A small project on verl, with an entrypoint, a config and a loop of its own."""
