"""Imported before vLLM, it lets a build for GPUs run on a CPU. The reference takes it as `model.external_lib`."""

from rlconform.standins import vllm

vllm.prepare("cpu")
