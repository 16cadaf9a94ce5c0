"""A compact reference for RL post-training of language models, with verl's names and config keys."""
