"""Updates and jobs on the real Megatron."""
