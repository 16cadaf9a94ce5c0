"""The scripted tools, as a class that verl's tool config can name."""

from typing import Any

from verl.tools import schemas
from verl.tools.base_tool import BaseTool

from rlconform.backends.scripted import run_tool


class ScriptedTool(BaseTool):
    async def execute(self, instance_id: str, parameters: dict[str, Any], **_: Any) -> tuple[Any, float, dict]:
        result = run_tool(self.name, **parameters)
        if not hasattr(schemas, "ToolResponse"):  # Before verl 0.6, a tool answers with text.
            return result, 0.0, {}
        content = {"text": result} if isinstance(result, str) else {"image": [result]}
        return schemas.ToolResponse(**content), 0.0, {}
