"""Lists jobs without httpx and pydantic, which take two thirds of a command's start.

It reads only a plain, successful answer from a broker of this very version, which needs no
checking. All else is asked again through the client, so errors, TLS and failover have one home.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import datetime
from functools import cached_property
from http.client import HTTPConnection, HTTPException
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlencode, urlsplit

from gpudeck.connection import Connection
from gpudeck.models.state import State
from gpudeck.version import __version__

if TYPE_CHECKING:
    from gpudeck.client.blocking import Client
    from gpudeck.models.job import JobPage

_PATIENCE_S = 2
_TIMES = ("submitted_at", "started_at", "finished_at")


class _Listed:
    """Stands in for a `Job` in a table or in JSON."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        times = {name: fields[name] and datetime.fromisoformat(fields[name]) for name in _TIMES}
        vars(self).update(fields | times)
        self.state = State(fields["state"])
        self.requires = SimpleNamespace(**fields["requires"])

    def model_dump(self) -> dict[str, Any]:
        return self._fields


class Glance:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @cached_property
    def client(self) -> Client:
        from gpudeck.client.blocking import client_of

        return client_of(self._connection)

    def close(self) -> None:
        if "client" in vars(self):
            self.client.close()

    def jobs(self, *, states: Iterable[str] = (), **filters: Any) -> JobPage:
        if "client" not in vars(self) and _is_direct(self._connection):
            with suppress(OSError, HTTPException, ValueError):
                if page := self._get({"state_filter": ",".join(states), **filters}):
                    return cast("JobPage", page)
        return self.client.jobs(states=states, **filters)

    def _get(self, params: dict[str, Any]) -> SimpleNamespace | None:
        url, token = urlsplit(self._connection.urls[0]), self._connection.token
        given = {k: "true" if v is True else v for k, v in params.items() if v or _is_number(v)}
        with closing(HTTPConnection(url.netloc, timeout=_PATIENCE_S)) as http:
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            http.request("GET", f"{url.path}/jobs?{urlencode(given)}", headers=headers)
            answer = http.getresponse()
            if answer.status != 200 or answer.getheader("X-Gpudeck-Version") != __version__:
                return None
            total = int(answer.getheader("X-Total-Count", ""))
            return SimpleNamespace(jobs=list(map(_Listed, json.load(answer))), total=total)


def _is_number(value: object) -> bool:
    return type(value) is int


def _is_direct(connection: Connection) -> bool:
    url = urlsplit(connection.urls[0])
    has_proxy = any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ)
    is_near = url.hostname in ("127.0.0.1", "localhost") or not has_proxy
    return len(connection.urls) == 1 and url.scheme == "http" and not url.username and is_near
