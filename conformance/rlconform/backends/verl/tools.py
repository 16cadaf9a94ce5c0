"""The scripted tools, as a class that verl's tool config can name."""

from verl.tools import schemas
from verl.tools.base_tool import BaseTool

from rlconform.backends.scripted import ScriptedCalls


class ScriptedTool(ScriptedCalls, BaseTool):
    response_type = getattr(schemas, "ToolResponse", None)  # Before verl 0.6, a tool answers with text.
