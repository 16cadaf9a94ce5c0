"""The weights that the sampler holds."""
