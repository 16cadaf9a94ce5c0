"""The scripted tools, as a class that verl's tool config can name."""

from typing import Any

from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

from rlconform.backends.scripted import run_tool


class ScriptedTool(BaseTool):
    async def execute(self, instance_id: str, parameters: dict[str, Any], **_: Any) -> tuple[Any, float, dict]:
        result = run_tool(self.name, **parameters)
        return ToolResponse(text=result) if isinstance(result, str) else ToolResponse(image=[result]), 0.0, {}
