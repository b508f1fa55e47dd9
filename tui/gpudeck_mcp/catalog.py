"""The tools. Each one's description is its function's docstring."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from mcp import types
from pydantic import BaseModel

from gpudeck_mcp import arguments, changing, looking
from gpudeck_mcp.bounds import Answer
from gpudeck_mcp.broker import Broker
from gpudeck_mcp.schema import input_schema


@dataclass(frozen=True)
class Tool:
    name: str
    effect: Literal["reads", "adds", "destroys"]
    arguments: type[BaseModel]
    run: Callable[[Broker, Any], Awaitable[Answer]]

    def describe(self) -> types.Tool:
        hints = types.ToolAnnotations(
            read_only_hint=self.effect == "reads",
            destructive_hint=self.effect == "destroys",
            # A job can do whatever its command does.
            open_world_hint=self.effect == "adds",
        )
        return types.Tool(
            name=self.name,
            description=" ".join((self.run.__doc__ or "").split()),
            input_schema=input_schema(self.arguments),
            annotations=hints,
        )


TOOLS = {
    tool.name: tool
    for tool in (
        Tool("submit", "adds", arguments.Submit, changing.submit),
        Tool("status", "reads", arguments.Status, looking.status),
        Tool("logs", "reads", arguments.Logs, looking.logs),
        Tool("list", "reads", arguments.Listing, looking.listing),
        Tool("why", "reads", arguments.OneJob, looking.why),
        Tool("cancel", "destroys", arguments.Cancel, changing.cancel),
        Tool("preempt", "destroys", arguments.Preempt, changing.preempt),
        Tool("edit", "destroys", arguments.Edit, changing.edit),
        Tool("signal", "destroys", arguments.Signal, changing.signal),
        Tool("rerun", "adds", arguments.Rerun, changing.rerun),
        Tool("events", "reads", arguments.Events, looking.events),
        Tool("workers", "reads", arguments.Workers, looking.workers),
        Tool("worker_delete", "destroys", arguments.WorkerDelete, changing.worker_delete),
    )
}
