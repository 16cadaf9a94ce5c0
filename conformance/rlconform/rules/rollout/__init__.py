"""Between the trainer, the sampler and the tools."""
