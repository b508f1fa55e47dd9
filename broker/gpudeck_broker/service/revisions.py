"""Edit and rerun: an earlier request with some fields changed, through the same preflight."""

import asyncio
from collections.abc import Sequence
from typing import Any

from gpudeck.errors import Refused
from gpudeck.models.access import Caller
from gpudeck.models.agent import Probe
from gpudeck.models.base import Problem
from gpudeck.models.preflight import Preflight
from gpudeck.models.request import MASK, JobRequest, Selection
from gpudeck.models.validation import refusal, validated
from gpudeck_broker.core import actions, checkpoints, submission
from gpudeck_broker.core.assignment import job_key
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import Draft
from gpudeck_broker.core.model import Job, Spec
from gpudeck_broker.core.presets import Presets
from gpudeck_broker.service import submissions
from gpudeck_broker.service.auth import check_owner
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.idempotency import IdempotencyKey
from gpudeck_broker.service.queries import show_job
from gpudeck_broker.service.submissions import inline_text
from gpudeck_broker.service.timings import Stopwatch
from gpudeck_broker.service.views import View

Fields = dict[str, Any]

_ARRAY_SHAPE = {"count", "sweep", "sweep_mode"}
_MERGED = ("env", "requires")


async def edit_job(
    broker: Broker, caller: Caller, job_id: int, changes: Fields, watch: Stopwatch
) -> View | Preflight:
    job = await broker.records.job(job_id)
    check_owner(caller, job)
    if obstacle := actions.obstacle("edit", job, changes):
        raise Refused(obstacle, 409)
    request, draft = await edit_draft(broker, [job], changes, watch)
    if request.dry_run and job.live:
        actions.check_edit(broker.writer.peek(), draft, [job])
        return actions.dry_run_answer(draft)
    if request.dry_run:
        return await submissions.dry_run(broker, draft, watch)
    if not await edit(broker, [job], draft, changes):
        raise Refused(f"Job {job_id} started or changed meanwhile; look at it again.", 409)
    view = show_job(broker, await broker.records.job(job_id))
    return view | {"warning": view["warning"] or " ".join(draft.messages("warning")) or None}


async def rerun_job(
    broker: Broker,
    caller: Caller,
    job_id: int,
    changes: Fields,
    idempotency_key: IdempotencyKey | None,
    watch: Stopwatch,
) -> View | Preflight:
    if not changes.get("dry_run") and (
        earlier := await submissions.repeated(broker, idempotency_key)
    ):
        return await submissions.show(broker, earlier)
    job = await broker.records.job(job_id)
    check_owner(caller, job)
    request, draft = await rerun_draft(broker, [job], changes, watch, as_array=False)
    return await submissions.conclude(broker, draft, request.dry_run, idempotency_key, watch)


async def edit_draft(
    broker: Broker, jobs: Sequence[Job], changes: Fields, watch: Stopwatch
) -> tuple[JobRequest, Draft]:
    """The jobs share a spec, and either all of them run or none does."""
    if jobs[0].live:
        return _running_edit_draft(broker, jobs, changes)
    if fixed := sorted(_ARRAY_SHAPE & changes.keys()):
        text = f"{fixed[0]} cannot be edited; cancel the job and submit or rerun it."
        raise refusal([Problem(field=fixed[0], message=text)])
    spec = jobs[0].spec
    request = await _revised(broker, spec, changes, without={"hold"})
    draft = await submissions.prepare(broker, request, spec.owner, watch)
    draft.indices, draft.is_array = [job.array_index for job in jobs], len(jobs) > 1
    draft.edit_of, draft.spec.timings = jobs[0], spec.timings
    draft.revises = spec
    checkpoints.check_edit(broker.writer.peek(), draft, jobs)
    return request, draft


def _running_edit_draft(
    broker: Broker, jobs: Sequence[Job], changes: Fields
) -> tuple[JobRequest, Draft]:
    old = jobs[0].spec.request
    context = {"cmd": ["true"], "project": old.project, "profile": old.profile}
    request = validated(JobRequest, context | changes)
    return request, actions.draft_edit(broker.config.settings.presets, jobs, request, changes)


async def edit(broker: Broker, jobs: Sequence[Job], draft: Draft, changes: Fields) -> list[int]:
    """Returns the ids of those that were still as the draft found them."""
    fields = sorted(changes.keys() - {"dry_run"})

    def change(cluster: Cluster) -> list[int]:
        same = [j for j in jobs if cluster.jobs.get(j.id) is j and j.spec is draft.revises]
        same = [job for job in same if bool(job.live) == draft.edits_running]
        if same and draft.edits_running:
            actions.check_edit(cluster, draft, same)
            if not draft.ok:
                raise refusal(draft.problems)
            submission.edit_running(cluster, same, draft, fields)
        elif same:
            submissions.check(broker, cluster, draft)
            submission.edit(cluster, same, draft, fields)
        return [job.id for job in same]

    return await broker.writer.write(change)


async def rerun_draft(
    broker: Broker, jobs: Sequence[Job], changes: Fields, watch: Stopwatch, *, as_array: bool
) -> tuple[JobRequest, Draft]:
    """The jobs share a spec. Members keep their indices, and so their sweep values."""
    spec, reshaped = jobs[0].spec, bool(_ARRAY_SHAPE & changes.keys())
    if spec.adopt_pid:
        raise Refused(f"Job {jobs[0].id} was adopted, so its environment is unknown.", 409)
    changes = dict(changes)
    resume = validated(Selection, {"resume": changes.pop("resume", None) or False}).resume
    if resume and reshaped:
        text = "A resumed job keeps its place in its array; leave out count and sweep."
        raise refusal([Problem(field="resume", message=text)])
    without = {"hold", "not_before", *(_ARRAY_SHAPE if reshaped else ())}
    request = await _revised(broker, spec, changes, without)
    draft = await submissions.prepare(broker, request, spec.owner, watch)
    if not reshaped:
        draft.indices, draft.is_array = [job.array_index for job in jobs], as_array
    draft.rerun_of, draft.revises = jobs[0].id, spec
    if resume:
        await _plan_resume(broker, draft, jobs)
    return request, draft


async def _plan_resume(broker: Broker, draft: Draft, jobs: Sequence[Job]) -> None:
    """For one job, ask its host whether the files are still there. For many, the agent tells."""
    found = None
    if len(jobs) == 1 and jobs[0].state.is_final and (host := checkpoints.host_of_files(jobs[0])):
        question = Probe(id="", job_key=job_key(jobs[0])), [host]
        found = (await broker.probes.ask([question])).get(host)
    checkpoints.plan_resume(draft, jobs, found)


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
