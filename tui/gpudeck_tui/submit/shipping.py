"""Gathers and uploads a job's files on a thread, so that the form stays alive."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpudeck.client.asynchronous import AsyncClient, connection_of
from gpudeck.client.blocking import client_of
from gpudeck.errors import GpudeckError
from gpudeck.models.base import Problem
from gpudeck.models.validation import refusal
from gpudeck.staging.bundle import Bundle, gather
from gpudeck.staging.upload import upload
from gpudeck_tui.submit.reading import Reading


class Shipping:
    def __init__(self, client: AsyncClient, here: str) -> None:
        self._connection = connection_of(client)
        self._here = Path(here)
        self._surveyed: tuple[object, Bundle] | None = None

    async def survey(self, reading: Reading) -> Bundle:
        """What would be sent. It is looked up again only when other files are named."""
        named = reading.snapshot, reading.files
        if not self._surveyed or self._surveyed[0] != named:
            self._surveyed = named, await asyncio.to_thread(self._gather, reading, hashed=False)
        return self._surveyed[1]

    async def send(self, reading: Reading, show: Callable[[int, int], None]) -> dict[str, Any]:
        """Upload the files and return the request's fields for them.

        `show(sent, total)` is called on this thread, ten times a second.
        """
        latest = [0, 0]
        abandoned = False

        def note(sent: int, total: int) -> None:
            if abandoned:
                raise GpudeckError("The form was closed.")
            latest[:] = sent, total

        task = asyncio.create_task(asyncio.to_thread(self._upload, reading, note))
        try:
            while not task.done():
                show(*latest)
                await asyncio.wait([task], timeout=0.1)
            return task.result()
        finally:
            abandoned = True
            task.cancel()

    def _upload(self, reading: Reading, note: Callable[[int, int], None]) -> dict[str, Any]:
        bundle = self._gather(reading, hashed=True)
        with client_of(self._connection) as client:
            return bundle.origin_fields() | {"snapshot": upload(client, bundle, note)}

    def _gather(self, reading: Reading, *, hashed: bool) -> Bundle:
        try:
            return gather(
                reading.files, snapshot=reading.snapshot, folder=self._here, hashed=hashed
            )
        except GpudeckError as error:
            field = "files" if reading.files else "snapshot"
            raise refusal([Problem(field=field, message=str(error))]) from None
