"""One HTTP request and how to read its answer, apart from the means of sending it."""

from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Generic, TypeVar

import httpx
from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    path: str
    read: Callable[[httpx.Response], T]
    params: Mapping[str, Any] = field(default_factory=dict)
    body: Any = None
    content: bytes | Iterable[bytes] | AsyncIterable[bytes] | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    wait_s: float = 0
    """How long the broker may hold the request open on purpose."""
    repeatable: bool = False
    """Whether it may be sent again after a lost reply. A GET always may."""

    def answer(self, response: httpx.Response) -> T:
        # A response and its stream refer to each other, so a log's chunks would wait for the GC.
        response.stream = httpx.ByteStream(b"")
        return self.read(response)

    def encoded(self) -> bytes | Iterable[bytes] | AsyncIterable[bytes] | None:
        if isinstance(self.body, BaseModel):
            return self.body.model_dump_json(exclude_unset=True).encode()
        return self.content if self.body is None else to_json(self.body)


def one(model: type[M]) -> Callable[[httpx.Response], M]:
    return lambda response: model.model_validate_json(response.content)


def many(model: type[M]) -> Callable[[httpx.Response], list[M]]:
    return lambda response: _list_of(model).validate_json(response.content)


def nothing(response: httpx.Response) -> None:
    return None


@cache
def _list_of(model: type[M]) -> TypeAdapter[list[M]]:
    return TypeAdapter(list[model])  # type: ignore[valid-type]
