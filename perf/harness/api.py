"""A bare client on one kept connection, which adds less to a timing than httpx does."""

import json
import time
from collections.abc import Iterator
from http.client import HTTPConnection, HTTPResponse
from typing import Any
from urllib.parse import urlsplit


class Api:
    """Sends JSON requests to a broker, or to jobd."""

    def __init__(self, url: str, token: str) -> None:
        self.url, self.token = url, token
        self._connection = HTTPConnection(urlsplit(url).netloc, timeout=600)
        self._used_at = 0.0

    def get(self, path: str) -> Any:
        return json.load(self.open("GET", path))

    def post(self, path: str, body: object = None, user: str = "bench") -> Any:
        return json.load(self.open("POST", path, body, user))

    def count(self, query: str) -> int:
        """Return the number of jobs that match a query."""
        response = self.open("GET", f"/jobs?{query}&limit=1")
        response.read()
        return int(response.headers["X-Total-Count"])

    def lines(self, path: str) -> Iterator[bytes]:
        return iter(Api(self.url, self.token).open("GET", path))

    def open(
        self, method: str, path: str, body: object = None, user: str = "bench"
    ) -> HTTPResponse:
        """Send a request, and return its unread response. Any status but 200 is an error."""
        if time.monotonic() - self._used_at > 3:  # the server may have closed it
            self._connection.close()
        headers = {"Authorization": f"Bearer {self.token}", "X-Gpudeck-User": user}
        content = None if body is None else json.dumps(body).encode()
        self._connection.request(
            method, path, content, headers | {"Content-Type": "application/json"}
        )
        response, self._used_at = self._connection.getresponse(), time.monotonic()
        if response.status != 200:
            raise RuntimeError(f"{method} {path}: {response.status} {response.read()[:500]!r}")
        return response
