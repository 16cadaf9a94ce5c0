"""The adapters, in a folder for each stack. They run in the stack's interpreter, where rlconform is not installed."""

from rlconform.backends.adapter import Adapter, StackRaised, stack_call
from rlconform.protocol import NotAdapted, Unsupported, WrongEnvironment

__all__ = ["Adapter", "NotAdapted", "StackRaised", "Unsupported", "WrongEnvironment", "stack_call"]
