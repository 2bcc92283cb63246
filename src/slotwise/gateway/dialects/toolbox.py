"""The tools of a Responses request as plain functions, which are all that a chat template knows."""

from dataclasses import dataclass
from typing import Final

from slotwise.errors import InvalidInput
from slotwise.gateway.dialects.exchange import arguments_of
from slotwise.gateway.events import Json
from slotwise.gateway.fields import Fields, present

_FREE_TEXT: Final = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True, slots=True)
class Tool:
    """As its client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False
    """It takes free text instead of JSON."""

    @property
    def function_name(self) -> str:
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


class Toolbox:
    """Leaves out the tools that only OpenAI's own servers can run, such as web search."""

    def __init__(self, tools: list[Fields]) -> None:
        self.functions: list[Json] = []
        self._tools: dict[str, Tool] = {}
        for tool in tools:
            if tool.peek("type", str) == "namespace":
                namespace = tool.need("name", str)
                for member in tool.objects("tools"):
                    self._add(member, namespace)
            else:
                self._add(tool, None)

    def find(self, function_name: str) -> Tool:
        return self._tools.get(function_name) or Tool(function_name)

    def _add(self, fields: Fields, namespace: str | None) -> None:
        if (kind := fields.take("type", str)) not in ("function", "custom"):
            return
        tool = Tool(fields.need("name", str), namespace, kind == "custom")
        if self._tools.setdefault(tool.function_name, tool) != tool:
            raise InvalidInput(f"{fields.path('name')}: two tools would be called {tool.function_name!r}")
        description = fields.take("description", str)
        if tool.custom and (grammar := fields.object("format").take("definition", str)):
            description = f"{description or ''}\n\nThe input follows this grammar:\n{grammar}".lstrip()
        function = present(
            name=tool.function_name,
            description=description,
            parameters=_FREE_TEXT if tool.custom else fields.take("parameters", dict),
            strict=fields.take("strict", bool),
        )
        self.functions.append({"type": "function", "function": function})


def function_name(reference: Fields) -> str:
    """For an earlier call, or a `tool_choice`."""
    return Tool(reference.need("name", str), reference.take("namespace", str)).function_name


def free_text(arguments: str) -> str:
    """What the model gave a custom tool."""
    text = arguments_of({"function": {"arguments": arguments}}).get("input")
    return text if isinstance(text, str) else arguments
