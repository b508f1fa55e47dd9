"""Edit and rerun: an earlier request with some fields changed, through the same preflight."""

import asyncio
from collections.abc import Sequence
from typing import Any

from gpudeck.errors import Refused
from gpudeck.wire.access import Caller
from gpudeck.wire.preflight import Preflight, Problem
from gpudeck.wire.problems import refusal, validated
from gpudeck.wire.request import MASK, JobRequest
from gpudeck_broker.core import actions, submission
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import Draft
from gpudeck_broker.core.model import Job, Spec
from gpudeck_broker.core.presets import Presets
from gpudeck_broker.service import submits
from gpudeck_broker.service.access import check_owner
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.queries import show_job
from gpudeck_broker.service.receipts import Ticket
from gpudeck_broker.service.staged import inline_text
from gpudeck_broker.service.stopwatch import Stopwatch
from gpudeck_broker.service.views.encoding import View

Fields = dict[str, Any]

_ARRAY_SHAPE = {"count", "sweep", "sweep_mode"}
_MERGED = ("env", "requires")


async def edit_job(
    broker: Broker, caller: Caller, job_id: int, changes: Fields, watch: Stopwatch
) -> View | Preflight:
    job = await broker.records.job(job_id)
    check_owner(caller, job)
    if obstacle := actions.obstacle("edit", job):
        raise Refused(obstacle, 409)
    request, draft = await edit_draft(broker, [job], changes, watch)
    if request.dry_run:
        return await submits.dry_run(broker, draft, watch)
    if not await edit(broker, [job], draft, changes):
        raise Refused(f"Job {job_id} started or changed meanwhile; look at it again.", 409)
    return show_job(broker, await broker.records.job(job_id))


async def rerun_job(
    broker: Broker,
    caller: Caller,
    job_id: int,
    changes: Fields,
    ticket: Ticket | None,
    watch: Stopwatch,
) -> View | Preflight:
    if not changes.get("dry_run") and (earlier := await submits.repeated(broker, ticket)):
        return await submits.show(broker, earlier)
    job = await broker.records.job(job_id)
    check_owner(caller, job)
    request, draft = await rerun_draft(broker, [job], changes, watch, as_array=False)
    return await submits.conclude(broker, draft, request.dry_run, ticket, watch)


async def edit_draft(
    broker: Broker, jobs: Sequence[Job], changes: Fields, watch: Stopwatch
) -> tuple[JobRequest, Draft]:
    """The jobs share a spec."""
    if fixed := sorted(_ARRAY_SHAPE & changes.keys()):
        text = f"{fixed[0]} cannot be edited; cancel the job and submit or rerun it."
        raise refusal([Problem(field=fixed[0], message=text)])
    spec = jobs[0].spec
    request = await _revised(broker, spec, changes, without={"hold"})
    draft = await submits.prepare(broker, request, spec.owner, watch)
    draft.indices, draft.is_array = [job.array_index for job in jobs], len(jobs) > 1
    draft.edit_of, draft.spec.timings = jobs[0], spec.timings
    draft.revises = spec
    return request, draft


async def edit(broker: Broker, jobs: Sequence[Job], draft: Draft, changes: Fields) -> list[int]:
    """Returns the ids of those that were still as the draft found them."""

    def change(cluster: Cluster) -> list[int]:
        same = [j for j in jobs if cluster.jobs.get(j.id) is j and j.spec is draft.revises]
        if queued := [job for job in same if not actions.obstacle("edit", job)]:
            submits.check(broker, cluster, draft)
            submission.edit(cluster, queued, draft, sorted(changes.keys() - {"dry_run"}))
        return [job.id for job in queued]

    return await broker.writer.write(change)


async def rerun_draft(
    broker: Broker, jobs: Sequence[Job], changes: Fields, watch: Stopwatch, *, as_array: bool
) -> tuple[JobRequest, Draft]:
    """The jobs share a spec. Members keep their indices, and so their sweep values."""
    spec, reshaped = jobs[0].spec, bool(_ARRAY_SHAPE & changes.keys())
    if spec.adopt_pid:
        raise Refused(f"Job {jobs[0].id} was adopted, so its environment is unknown.", 409)
    without = {"hold", "not_before", *(_ARRAY_SHAPE if reshaped else ())}
    request = await _revised(broker, spec, changes, without)
    draft = await submits.prepare(broker, request, spec.owner, watch)
    if not reshaped:
        draft.indices, draft.is_array = [job.array_index for job in jobs], as_array
    draft.rerun_of = jobs[0].id
    return request, draft


async def _revised(broker: Broker, spec: Spec, changes: Fields, without: set[str]) -> JobRequest:
    """What the user gave then, so that today's profiles and projects lie under it."""
    fields = _as_given(spec, broker.config.settings.presets, without)
    if fields.get("files") and "files" not in changes:
        fields["files"] = await asyncio.to_thread(inline_text, broker.blobs, fields["files"])
    _check_env(spec, fields.get("env", {}), changes.get("env", {}))
    for name in _MERGED:
        if isinstance(changes.get(name), dict):
            both = fields.get(name, {}) | _unmasked(changes[name])
            changes = changes | {name: {k: v for k, v in both.items() if v is not None}}
    return validated(JobRequest, fields | changes)


def _as_given(spec: Spec, presets: Presets, without: set[str]) -> Fields:
    """Undoes what the preflight has merged into the fields that the user set."""
    request = spec.request
    fields = request.model_dump(include=set(spec.given) - without)
    if fields.get("vram_gb", 0) is None:
        fields["vram_gb"] = "auto"
    if fields.get("cwd", "") is None:  # staged files replaced the folder that implied its project
        fields["project"] = request.project
    bare = JobRequest(cmd=["true"], project=request.project, profile=request.profile)
    for name, laid in presets.resolve(bare).request.model_dump(include=set(_MERGED)).items():
        if name in fields:
            fields[name] = {k: v for k, v in fields[name].items() if laid.get(k) != v}
    return fields


def _unmasked(values: Fields) -> Fields:
    """A value that was read masked and sent back as it was means "as before"."""
    return {name: value for name, value in values.items() if value != MASK}


def _check_env(spec: Spec, old: Fields, new: object) -> None:
    if spec.env_erased and isinstance(new, dict) and old.keys() - _unmasked(new).keys():
        text = (
            "Its environment was erased some time after it ended; submit it afresh, "
            "or set env to null (--no-env) to run it without."
        )
        raise refusal([Problem(field="env", message=text)])
