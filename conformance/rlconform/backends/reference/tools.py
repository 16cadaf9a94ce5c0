"""The scripted tools, as a class that the reference's tool config can name."""

from rlconform.backends.scripted import ScriptedCalls
from rlref.tokens.tools import BaseTool, ToolResponse


class ScriptedTool(ScriptedCalls, BaseTool):
    response_type = ToolResponse
