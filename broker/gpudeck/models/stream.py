"""The live stream: a snapshot, then numbered changes."""

from datetime import datetime

from pydantic import Field

from gpudeck.models.access import Caller
from gpudeck.models.base import Message
from gpudeck.models.job import ArrayStatus, JobRow, Outlook
from gpudeck.models.worker import Worker

KEEPALIVE_S = 2.0


class Update(Message):
    """One message of the live stream, in which each item replaces the one with its id.

    Update 0 begins a snapshot: the workers, the jobs that run, and those that ended last. The queue
    follows in parts while `loading` is true. An empty update comes every two seconds.
    """

    seq: int
    now: datetime
    loading: bool = False
    caller: Caller | None = Field(
        None, description="The token's name and role; sent only in update 0."
    )
    jobs: list[JobRow] = []
    arrays: list[ArrayStatus] = []
    workers: list[Worker] = []
    removed_workers: list[str] = []


class Outlooks(Message):
    """The ETAs of some jobs and arrays.

    ETAs move for the whole queue at once, so a screen asks only for the rows that it shows.
    """

    jobs: dict[int, Outlook] = {}
    arrays: dict[int, ArrayStatus] = {}
    drains_in_s: float | None = None
