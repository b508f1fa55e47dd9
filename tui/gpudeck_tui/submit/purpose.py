"""What the form is for: a new job, a rerun or an edit."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from gpudeck.client.asynchronous import AsyncClient, connection_of
from gpudeck.home import Home
from gpudeck.models.job import Job
from gpudeck.models.preflight import Preflight
from gpudeck.models.request import JobRequest
from gpudeck.submitting.environment import inherited_fields
from gpudeck.submitting.options import build_request
from gpudeck.submitting.slurm_script import script_warnings
from gpudeck_tui.submit.fields import ONLY_WHEN_NEW, Texts
from gpudeck_tui.submit.reading import Reading, texts_of


class Sent(NamedTuple):
    job_id: int
    """For an array, that of its first member."""
    news: str


class Purpose(ABC):
    client: AsyncClient
    title: str
    verb: tuple[str, ...]
    """The start of the equal command."""
    before: Texts
    """What the fields hold if nothing is asked for."""
    kept: Texts
    """For empty fields that stand for something which cannot be shown."""
    left_out: tuple[str, ...]
    """The fields that the form does not offer."""

    @abstractmethod
    def command_and_env(self, reading: Reading) -> tuple[list[str], dict[str, str]]:
        """Return what the job would run, and those of its variables that are known here."""

    @abstractmethod
    async def check(self, reading: Reading) -> Preflight: ...

    @abstractmethod
    async def send(self, reading: Reading, key: str) -> Sent: ...


class NewJob(Purpose):
    title = "New job"
    verb = ("submit",)
    left_out = ("resume",)

    def __init__(self, client: AsyncClient, home: Home, here: str) -> None:
        self.client, self._home = client, home
        self.before, self.kept = {"cwd": here}, {}

    def command_and_env(self, reading: Reading) -> tuple[list[str], dict[str, str]]:
        request = self._request(reading)
        return request.cmd, request.env

    async def check(self, reading: Reading) -> Preflight:
        return await self.client.preflight(self._request(reading))

    async def send(self, reading: Reading, key: str) -> Sent:
        request = self._request(reading)
        if request.array_count:
            array = await self.client.submit_array(request, idempotency_key=key)
            return Sent(
                array.array_id, f"Submitted A{array.array_id}, an array of {array.count:,}."
            )
        return _submitted(await self.client.submit(request, idempotency_key=key))

    def _request(self, reading: Reading) -> JobRequest:
        token = connection_of(self.client).token
        fields: dict[str, Any] = {"cwd": self.before["cwd"] or None, **reading.fields}
        written_env = fields.get("env", {})
        fields |= inherited_fields(self._home, token, written_env, with_env=reading.inherit)
        fields["local_warnings"] = script_warnings(fields) + fields.get("local_warnings", [])
        return build_request(fields | {"submitted_via": "tui"})


class Revision(Purpose):
    """A form that starts from an existing job."""

    def __init__(self, client: AsyncClient, job: Job) -> None:
        self.client, self._id, self.kept = client, job.id, _kept(job)
        self._cmd = job.cmd
        self.left_out = (*ONLY_WHEN_NEW, "resume")

    def command_and_env(self, reading: Reading) -> tuple[list[str], dict[str, str]]:
        return reading.fields.get("cmd", self._cmd), reading.fields.get("env", {})


class Rerun(Revision):
    def __init__(self, client: AsyncClient, job: Job) -> None:
        super().__init__(client, job)
        if job.state.is_final and job.resume_on:
            self.left_out = ONLY_WHEN_NEW
        self.before = texts_of(job) | {"hold": "", "not_before": ""}
        self.title, self.verb = f"Rerun job {job.id}", ("rerun", str(job.id))

    async def check(self, reading: Reading) -> Preflight:
        return await self.client.preflight_rerun(self._id, **reading.fields)

    async def send(self, reading: Reading, key: str) -> Sent:
        return _submitted(await self.client.rerun(self._id, idempotency_key=key, **reading.fields))


class Edit(Revision):
    def __init__(self, client: AsyncClient, job: Job) -> None:
        super().__init__(client, job)
        self.before = texts_of(job) | {"hold": "yes" * job.held}
        self.title, self.verb = f"Edit job {job.id}", ("edit", str(job.id))

    async def check(self, reading: Reading) -> Preflight:
        return await self.client.preflight_edit(self._id, **reading.fields)

    async def send(self, reading: Reading, key: str) -> Sent:
        if reading.fields:
            await self.client.edit(self._id, **reading.fields)
        return Sent(self._id, f"Edited job {self._id}.")


def _submitted(job: Job) -> Sent:
    return Sent(job.id, f"Submitted job {job.id}.")


def _kept(job: Job) -> Texts:
    had = {"env": job.env, "files": job.files, "snapshot": job.snapshot}
    return {field: "as before" for field, value in had.items() if value}
