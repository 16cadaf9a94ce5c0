"""Megatron-Core on a CPU, where plain torch does the work of TransformerEngine's kernels."""

PACKAGES = ("megatron", "mbridge")


def play_on_the_cpu() -> None:
    """Once the CPU plays CUDA for those packages, and before the stack is imported."""
    from rlconform.standins.megatron import host

    host.play_a_gpu()
    from rlconform.standins.megatron import adam, layers

    layers.replace_transformer_engine()
    adam.replace_fused_adam()
