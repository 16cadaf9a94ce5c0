"""The adapters, in a folder for each stack. They run in the stack's interpreter, where rlconform is not installed."""

from rlconform.adapting.adapter import Adapter, stack_call
from rlconform.protocol import NotAdapted, Unsupported, WrongEnvironment
from rlconform.standins import StandIn

__all__ = ["Adapter", "NotAdapted", "StandIn", "Unsupported", "WrongEnvironment", "stack_call"]
