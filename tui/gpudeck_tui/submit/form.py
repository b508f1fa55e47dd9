"""The submit form's behaviour, without its widgets: checking, uploading and sending."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gpudeck.client.asynchronous import AsyncClient, connection_of
from gpudeck.client.blocking import client_of
from gpudeck.errors import GpudeckError, Refused
from gpudeck.home import Home
from gpudeck.models.base import Problem
from gpudeck.models.job import Job
from gpudeck.models.preflight import Preflight
from gpudeck.models.request import JobRequest
from gpudeck.models.validation import refusal
from gpudeck.staging.bundle import STAND_IN, Bundle, build_bundle
from gpudeck.staging.live_tree import live_tree_warnings
from gpudeck.staging.upload import upload
from gpudeck.submitting.environment import current_folder, env_warnings, inherited_fields
from gpudeck.submitting.options import SWITCH, build_request, equivalent_command
from gpudeck.submitting.sessions import SHELL_FIELDS, default_shell
from gpudeck.submitting.slurm_script import script_warnings
from gpudeck_tui.feed import Feed
from gpudeck_tui.submit.fields import (
    ONLY_WHEN_NEW,
    FieldTexts,
    ParsedForm,
    parse_form,
    refilled_value_problems,
    texts_from_job,
    with_field_label,
)
from gpudeck_tui.submit.history import FormDraft, FormHistory, drafts_of
from gpudeck_tui.submit.preflight import CheckResult, SuggestedFix, suggested_fixes, undo_folder_fix

_NO_COMMAND = Problem(field="cmd", message="Type the command to run.")


class SubmitForm:
    """Keeps, checks and sends the submit form's draft. The widgets are elsewhere."""

    def __init__(
        self, feed: Feed, home: Home, rerun: Job | None, edit: Job | None, *, shell: bool = False
    ) -> None:
        client = feed.client
        old_job = rerun or edit
        self._folder = _start_folder()
        self._old_job = old_job
        self.is_new = old_job is None
        self.mode: FormMode = (NewShellMode if shell else NewJobMode)(client, home, self._folder)
        if old_job:
            self.mode = RerunMode(client, old_job) if rerun else EditMode(client, old_job)
        self._saved = FormHistory(home, ",".join(connection_of(client).urls))
        self._saved_folder_texts = self._saved.folder_choice() if self.is_new else {}
        self._uploader = FileUploader(client, self._folder)
        self._drafts = drafts_of(feed)
        self.history = self._saved.commands()
        self.draft = self._drafts.get(self.mode.title) or FormDraft(self.initial_texts())

    def initial_texts(self) -> dict[str, str]:
        """Return what the fields hold before the user types anything."""
        return {**self.mode.initial_texts, **self.mode.presets, **self._saved_folder_texts}

    def parse(self) -> ParsedForm:
        """Parse the draft, with the problems that can be found without the broker."""
        parsed = parse_form(self.draft.texts, self.mode.initial_texts)
        if self._old_job:
            parsed.problems += refilled_value_problems(self._old_job, parsed.fields.get("cmd", []))
        return parsed

    def follow_default_folder(self) -> FieldTexts:
        """Work out the folder that a new job gets by default, which other fields can change.

        Returns the Folder field's new text, unless the user has chosen a folder.
        """
        if not self.is_new:
            return {}
        parsed = self.parse()
        has_inputs = parsed.job_file.under(parsed.fields).get("input_from")
        default = parsed.job_file.fields.get("cwd", None if has_inputs else self._folder) or ""
        before = self.mode.initial_texts["cwd"]
        self.mode.initial_texts = {**self.mode.initial_texts, "cwd": default}
        return {"cwd": default} if self.draft.texts.get("cwd") == before != default else {}

    @property
    def has_command(self) -> bool:
        return any(self.draft.texts.get(name, "").strip() for name in ("cmd", "config"))

    def equivalent_command(self) -> str | None:
        """Return the `gpudeck` command that does the same as the form.

        Returns None while a field cannot be read, since the command would silently lack it.
        """
        parsed = self.parse()
        if parsed.problems:
            return None
        return equivalent_command(parsed.fields, self.mode.subcommand, parsed.flags)

    def keep_draft(self) -> None:
        """Keep the draft for the next time that this form is opened."""
        self._drafts[self.mode.title] = self.draft

    def remember_fix(self, fix: SuggestedFix) -> None:
        """Remember a fix about the folder for later jobs, or forget the fix that `fix` undoes."""
        if fix.is_about_folder and self.is_new:
            self._remember_folder({} if fix == undo_folder_fix(self._folder) else fix.texts)

    async def check(self) -> CheckResult:
        """Ask the broker what would happen to the draft. Nothing is queued or uploaded."""
        parsed = self.parse()
        bundle = None
        if parsed.problems or not self.has_command:
            return CheckResult(parsed.problems)
        try:
            if parsed.is_staged:
                bundle = await self._uploader.preview(parsed)
                parsed.fields |= bundle.origin_fields() | STAND_IN
                cmd, env = self.mode.command_and_env(parsed)
                warnings = await asyncio.to_thread(live_tree_warnings, bundle, cmd, env)
                parsed.fields["local_warnings"] = warnings
            preflight = await self.mode.check(parsed)
        except GpudeckError as error:
            return self.result_of_error(error)
        problems = preflight.validation.problems
        return replace(self._result(problems), preflight=preflight, bundle=bundle)

    async def send(self, show_upload: Callable[[int, int], None]) -> SentJob:
        """Upload the draft's files and submit it. Raises a `GpudeckError` if that is refused."""
        parsed = self.parse()
        key = self.draft.idempotency_key()
        texts = dict(self.draft.texts)
        if not self.has_command:
            parsed.problems.append(_NO_COMMAND)
        if parsed.problems:
            raise refusal(parsed.problems)
        if parsed.is_staged:
            parsed.fields |= await self._uploader.send(parsed, show_upload)
        sent = await self.mode.send(parsed, key)
        self._drafts.pop(self.mode.title, None)
        if texts["cmd"].strip():
            self._saved.add_command(texts["cmd"].strip())
        if self._saved_folder_texts and not self._uses_saved_folder(texts):
            self._remember_folder({})
        return sent

    def result_of_error(self, error: GpudeckError) -> CheckResult:
        """Turn an error into problems that the form can show."""
        problems = error.problems if isinstance(error, Refused) else []
        return self._result(problems or [Problem(message=str(error))])

    def _result(self, problems: list[Problem]) -> CheckResult:
        fixes = suggested_fixes(problems, self._folder)
        if not fixes and self._uses_saved_folder(self.draft.texts):
            fixes = [undo_folder_fix(self._folder)]
        return CheckResult([with_field_label(problem) for problem in problems], fixes=fixes)

    def _uses_saved_folder(self, texts: FieldTexts) -> bool:
        """Say whether a choice of folder is saved, and `texts` still keeps to that choice."""
        saved = self._saved_folder_texts
        return bool(saved) and saved.items() <= texts.items()

    def _remember_folder(self, texts: FieldTexts) -> None:
        self._saved_folder_texts = dict(texts)
        self._saved.choose_folder(texts)


def _start_folder() -> str:
    """Return the folder that the cockpit runs in, or "" if that is gone."""
    try:
        return current_folder()
    except GpudeckError:
        return ""


class SentJob(NamedTuple):
    """The result of a submit: the job, and the message for the toast."""

    job_id: int
    """For an array, the id of its first member."""
    message: str


class FormMode(ABC):
    """What the form is for: a new job, a rerun or an edit. Each makes its own broker requests."""

    client: AsyncClient
    title: str
    subcommand: tuple[str, ...]
    """The start of the equivalent `gpudeck` command."""
    initial_texts: FieldTexts
    """What the fields hold before the user changes any."""
    presets: FieldTexts = {}
    """What is filled in for the user, and counts as typed."""
    placeholders: FieldTexts
    """Placeholders for empty fields that stand for something which cannot be shown."""
    omitted_fields: tuple[str, ...]
    """The fields that the form does not offer."""

    @abstractmethod
    def command_and_env(self, parsed: ParsedForm) -> tuple[list[str], dict[str, str]]:
        """Return the job's command, and the job's variables as far as this machine knows them."""

    @abstractmethod
    async def check(self, parsed: ParsedForm) -> Preflight:
        """Ask the broker for a preflight."""

    @abstractmethod
    async def send(self, parsed: ParsedForm, key: str) -> SentJob:
        """Make the change. `key` is the idempotency key."""


class NewJobMode(FormMode):
    """Submits a new job or array, which inherits this shell's folder and variables."""

    title = "New job"
    subcommand = ("submit",)
    omitted_fields = ("resume",)

    def __init__(self, client: AsyncClient, home: Home, folder: str) -> None:
        self.client = client
        self._home = home
        self.initial_texts = {"cwd": folder}
        self.placeholders = {}

    def command_and_env(self, parsed: ParsedForm) -> tuple[list[str], dict[str, str]]:
        request = self._request(parsed)
        return request.cmd, request.env

    async def check(self, parsed: ParsedForm) -> Preflight:
        return await self.client.preflight(self._request(parsed))

    async def send(self, parsed: ParsedForm, key: str) -> SentJob:
        request = self._request(parsed)
        if request.array_count:
            array = await self.client.submit_array(request, idempotency_key=key)
            return SentJob(
                array.array_id, f"Submitted A{array.array_id}, an array of {array.count:,}."
            )
        return _submitted(await self.client.submit(request, idempotency_key=key))

    def _request(self, parsed: ParsedForm) -> JobRequest:
        token = connection_of(self.client).token
        fields = parsed.job_file.under(parsed.fields)
        fields.setdefault("cwd", self.initial_texts["cwd"] or None)
        written_env = fields.get("env", {})
        fields |= inherited_fields(self._home, token, written_env, with_env=parsed.inherit)
        fields["local_warnings"] = script_warnings(fields) + fields.get("local_warnings", [])
        if parsed.inherit:
            fields["local_warnings"] += env_warnings(self._home, token, fields["env"])
        return build_request(fields | {"submitted_via": "tui"})


class NewShellMode(NewJobMode):
    """Submits a shell: a new job whose fields start out as `gpudeck shell` would set them."""

    title = "New shell"

    def __init__(self, client: AsyncClient, home: Home, folder: str) -> None:
        super().__init__(client, home, folder)
        [shell] = default_shell(in_container=False)
        self.presets = {"cmd": shell, "gpus": "1"}
        for name, value in SHELL_FIELDS.items():
            self.presets[name] = value if isinstance(value, str) else SWITCH.write(value)[0]


class ExistingJobMode(FormMode):
    """A mode that starts from an existing job, and sends only the fields that were changed."""

    def __init__(self, client: AsyncClient, job: Job) -> None:
        self.client = client
        self._id = job.id
        self.placeholders = _hidden_placeholders(job)
        self._cmd = job.cmd
        self.omitted_fields = (*ONLY_WHEN_NEW, "resume")

    def command_and_env(self, parsed: ParsedForm) -> tuple[list[str], dict[str, str]]:
        return parsed.fields.get("cmd", self._cmd), parsed.fields.get("env", {})


class RerunMode(ExistingJobMode):
    """Queues a changed copy of a job."""

    def __init__(self, client: AsyncClient, job: Job) -> None:
        super().__init__(client, job)
        if job.state.is_final and job.resume_on:
            self.omitted_fields = ONLY_WHEN_NEW
        self.initial_texts = texts_from_job(job) | {"hold": "", "not_before": ""}
        self.title = f"Rerun job {job.id}"
        self.subcommand = ("rerun", str(job.id))

    async def check(self, parsed: ParsedForm) -> Preflight:
        return await self.client.preflight_rerun(self._id, **parsed.fields)

    async def send(self, parsed: ParsedForm, key: str) -> SentJob:
        return _submitted(await self.client.rerun(self._id, idempotency_key=key, **parsed.fields))


class EditMode(ExistingJobMode):
    """Changes a job that has not ended, which keeps its id."""

    def __init__(self, client: AsyncClient, job: Job) -> None:
        super().__init__(client, job)
        self.initial_texts = texts_from_job(job) | {"hold": "yes" if job.held else ""}
        self.title = f"Edit job {job.id}"
        self.subcommand = ("edit", str(job.id))

    async def check(self, parsed: ParsedForm) -> Preflight:
        return await self.client.preflight_edit(self._id, **parsed.fields)

    async def send(self, parsed: ParsedForm, key: str) -> SentJob:
        if parsed.fields:
            await self.client.edit(self._id, **parsed.fields)
        return SentJob(self._id, f"Edited job {self._id}.")


def _submitted(job: Job) -> SentJob:
    return SentJob(job.id, f"Submitted job {job.id}.")


def _hidden_placeholders(job: Job) -> FieldTexts:
    """Mark the fields whose values a job has but the broker does not reveal."""
    had = {"env": job.env, "files": job.files, "snapshot": job.snapshot}
    return {field: "as before" for field, value in had.items() if value}


class FileUploader:
    """Gathers and uploads a job's files on a thread, so that the form stays responsive."""

    def __init__(self, client: AsyncClient, folder: str) -> None:
        self._connection = connection_of(client)
        self._folder = Path(folder)
        self._last_preview: tuple[object, Bundle] | None = None

    async def preview(self, parsed: ParsedForm) -> Bundle:
        """Return what would be sent. The files are listed again only when others are named."""
        named = parsed.snapshot, parsed.files
        if not self._last_preview or self._last_preview[0] != named:
            self._last_preview = named, await asyncio.to_thread(self._gather, parsed, hashed=False)
        return self._last_preview[1]

    async def send(self, parsed: ParsedForm, show: Callable[[int, int], None]) -> dict[str, Any]:
        """Upload the files and return the request's fields for them.

        `show(sent, total)` is called on this thread, ten times a second.
        """
        latest = [0, 0]
        abandoned = False

        def on_progress(sent: int, total: int) -> None:
            if abandoned:
                raise GpudeckError("The form was closed.")
            latest[:] = sent, total

        task = asyncio.create_task(asyncio.to_thread(self._upload, parsed, on_progress))
        try:
            while not task.done():
                show(*latest)
                await asyncio.wait([task], timeout=0.1)
            return task.result()
        finally:
            abandoned = True
            task.cancel()

    def _upload(
        self, parsed: ParsedForm, on_progress: Callable[[int, int], None]
    ) -> dict[str, Any]:
        bundle = self._gather(parsed, hashed=True)
        with client_of(self._connection) as client:
            return bundle.origin_fields() | {"snapshot": upload(client, bundle, on_progress)}

    def _gather(self, parsed: ParsedForm, *, hashed: bool) -> Bundle:
        try:
            return build_bundle(
                parsed.files, snapshot=parsed.snapshot, folder=self._folder, hashed=hashed
            )
        except GpudeckError as error:
            field = "files" if parsed.files else "snapshot"
            raise refusal([Problem(field=field, message=str(error))]) from None
