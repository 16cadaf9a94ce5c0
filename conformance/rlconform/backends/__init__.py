"""The worker and the adapters. All of this runs in the backend's interpreter, where rlconform is not installed."""

from rlconform.backends.adapter import Adapter, StackRaised, Unsupported, stack_call

__all__ = ["Adapter", "StackRaised", "Unsupported", "stack_call"]
