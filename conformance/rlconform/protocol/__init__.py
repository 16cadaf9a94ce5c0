"""What the suite and a worker say to each other. Both sides import it, so that it needs only the standard library.

An operation is a subclass of `Request`, which names the type of its answer. The client sends its fields, the worker
passes them to the adapter's method of the same name, and the client holds what comes back to that type.
"""

from rlconform.protocol.request import Request
from rlconform.protocol.shapes import Shape
from rlconform.protocol.unsupported import NotAdapted, Unsupported, WrongEnvironment

VERSION = 1

__all__ = ["VERSION", "NotAdapted", "Request", "Shape", "Unsupported", "WrongEnvironment"]
