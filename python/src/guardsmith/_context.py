"""What the guard is told: a proposed call, and all that came before it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Tool:
    """A tool, as it was described to the agent. `parameters` is a JSON schema."""

    name: str
    description: str = ""
    parameters: Any = None

    def _wire(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


@dataclass(frozen=True)
class Action:
    """A tool call. `thought` is what the agent wrote beside it."""

    tool: str
    arguments: Any = field(default_factory=dict)
    thought: str = ""

    def _wire(self) -> dict[str, Any]:
        call = {"tool": self.tool, "arguments": self.arguments}
        return {"thought": self.thought, **call} if self.thought else call


class Context:
    """A workflow so far. Add its messages and the calls' results, oldest first."""

    def __init__(
        self, request: str | None = None, tools: Iterable[Tool] = (), *, system: str | None = None
    ) -> None:
        self._request = request
        self._tools = list(tools)
        self._history: list[dict[str, Any]] = []
        self._system: list[str] = []
        self.add_system(system or "")

    def add_system(self, text: str) -> None:
        """Adds instructions of the operator: a system or a developer message."""
        if text.strip():
            self._system.append(text.strip())

    def add_user(self, text: str) -> None:
        """Adds a message of the user. The first is the request."""
        if self._request is None:
            self._request = text
        else:
            self._history.append({"user": text})

    def add_assistant(self, text: str) -> None:
        """Adds a message of the agent that has no call. Text beside a call is its `thought`."""
        if text.strip():
            self._history.append({"assistant": text})

    def add_result(self, action: Action, observation: str) -> None:
        """Adds a call, and what the agent was shown in return."""
        self._history.append({**action._wire(), "observation": observation})

    def _user_texts(self) -> list[str]:
        return [self._request or "", *(turn["user"] for turn in self._history if "user" in turn)]

    def _wire(self) -> dict[str, Any]:
        return {
            **({"system": "\n\n".join(self._system)} if self._system else {}),
            "request": self._request or "",
            "tools": [tool._wire() for tool in self._tools],
            "history": list(self._history),
        }


# Stands for a call that was trimmed from a conversation, or for the source of a message that only
# has the user's role, such as a summary. Either text may hold an injection.
UNKNOWN_CALL = Action("unknown")
