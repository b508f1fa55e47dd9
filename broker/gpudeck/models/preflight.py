"""The answers to "what would happen if I submitted this?" and "why does this job wait?"."""

from typing import Any, Literal

from pydantic import Field

from gpudeck.models.base import Message, Problem
from gpudeck.models.job import Etas, Timing
from gpudeck.models.state import State


class Reason(Message):
    """One obstacle on a host, as a code for programs and a text for people."""

    code: str
    text: str


class CardVerdict(Message):
    """Whether a job fits on one GPU now."""

    index: int
    model: str
    fits: bool
    text: str = Field(description="What is free or missing, and who is using the rest.")


class HostVerdict(Message):
    """Whether a host could run a job now, later or never, and why."""

    host: str
    verdict: Literal["now", "wait", "never"]
    summary: str
    gpu_indices: list[int] = []
    reasons: list[Reason] = []
    cards: list[CardVerdict] = []
    files: Literal["ok", "missing", "not checked"] | None = None
    simulated: bool = False


class Validation(Message):
    """The faults of a request, and the settings that the job would have."""

    errors: list[str] = []
    warnings: list[str] = []
    problems: list[Problem] = Field(
        [], description="The errors and warnings, with their fields and suggested fixes."
    )
    effective: dict[str, Any] = Field({}, description="The settings that the job would have.")
    sources: dict[str, str] = Field({}, description="Where each effective setting came from.")


class Preflight(Etas):
    """The answer to a dry run: whether, where and when a request would run."""

    state: Literal["dry-run"] = "dry-run"
    ok: bool
    would_route_to: list[str] = Field(description="The hosts that could ever run the job.")
    would_use_worker: str | None = Field(
        None, description="The host on which the job would start right now."
    )
    would_use_workers: list[str] = Field(
        [], description="The host on which each rank would start right now."
    )
    gpu_indices: list[int] = []
    already_running: bool = Field(
        False, description="The request edits a job that is already running there."
    )
    wait_reason: str | None = None
    hosts: list[HostVerdict] = []
    array_count: int = 1
    validation: Validation
    timings: list[Timing] = []


class Why(Etas):
    """The explanation of what an existing job waits for."""

    job_id: int
    state: State
    summary: str
    hosts: list[HostVerdict] = []


class Choices(Message):
    """Names that a form can complete."""

    hosts: list[str]
    tags: list[str]
    projects: list[str]
    profiles: list[str]
    gpu_models: list[str] = []
