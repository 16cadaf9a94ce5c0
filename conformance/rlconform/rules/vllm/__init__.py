"""Jobs that sample from the real vLLM."""
