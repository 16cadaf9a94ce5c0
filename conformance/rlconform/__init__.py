"""A conformance suite for the stacks that post-train language models with reinforcement learning."""

__version__ = "0.2.0"
