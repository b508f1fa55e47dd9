"""Edits and reruns jobs: an earlier request with some fields changed, through the same preflight.

An edit gives live jobs a new spec, and a rerun queues new jobs. Both start from what the user gave
at the time, so that today's profiles and projects apply beneath it.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from gpudeck.models.access import Caller
from gpudeck.models.actions import Selection
from gpudeck.models.agent import Probe
from gpudeck.models.base import Problem
from gpudeck.models.preflight import Preflight
from gpudeck.models.request import MASK, JobRequest
from gpudeck.models.validation import refusal, validated
from gpudeck_broker.core import actions, checkpoints, rules, submission
from gpudeck_broker.core.assignment import job_key
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import JobDraft
from gpudeck_broker.core.environments import lacks_values
from gpudeck_broker.core.errors import Conflict
from gpudeck_broker.core.model import Job, Spec
from gpudeck_broker.core.presets import Presets
from gpudeck_broker.service import submissions
from gpudeck_broker.service.auth import check_owner
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.idempotency import IdempotencyKey
from gpudeck_broker.service.metrics import Stopwatch
from gpudeck_broker.service.queries import show_job
from gpudeck_broker.service.views import View

RequestFields = dict[str, Any]
"""Some fields of a `JobRequest`, by name and not yet validated."""

_ARRAY_FIELDS = {"count", "sweep", "sweep_mode"}
# A change to one of these is merged into the old value key by key, and null removes a key.
_MERGED_FIELDS = ("env", "requires")


async def edit_job(
    broker: Broker, caller: Caller, job_id: int, changes: RequestFields, stopwatch: Stopwatch
) -> View | Preflight:
    """Change fields of one job's request, or for a dry run say what would happen."""
    job = await broker.records.job(job_id)
    check_owner(caller, job)
    reason = actions.why_not_allowed("edit", job, changes, caller)
    if reason:
        raise Conflict(reason)
    request, draft = await prepare_edit(broker, caller, [job], changes, stopwatch)
    if request.dry_run and job.live:
        actions.check_running_edit(broker.writer.peek(), draft, [job])
        return actions.preview_running_edit(draft)
    if request.dry_run:
        return await submissions.preview(broker, draft, stopwatch)
    if not await commit_edit(broker, [job], draft, changes):
        raise Conflict(f"Job {job_id} started or changed meanwhile; check its state and try again.")
    view = show_job(broker, await broker.records.job(job_id))
    if not view["warning"]:
        view["warning"] = " ".join(draft.messages("warning")) or None
    return view


async def rerun_job(
    broker: Broker,
    caller: Caller,
    job_id: int,
    changes: RequestFields,
    idempotency_key: IdempotencyKey | None,
    stopwatch: Stopwatch,
) -> View | Preflight:
    """Queue a new job like an earlier one, or for a dry run say what would happen."""
    if not changes.get("dry_run"):
        earlier = await submissions.replay_response(broker, idempotency_key)
        if earlier:
            return earlier
    job = await broker.records.job(job_id)
    check_owner(caller, job)
    reason = rules.why_only_an_admin_may_rerun(caller, job)
    if reason:
        raise Conflict(reason)
    request, draft = await prepare_rerun(broker, caller, [job], changes, stopwatch, as_array=False)
    if request.dry_run:
        return await submissions.preview(broker, draft, stopwatch)
    return await submissions.enqueue_and_respond(broker, draft, idempotency_key, stopwatch)


async def prepare_edit(
    broker: Broker,
    caller: Caller,
    jobs: Sequence[Job],
    changes: RequestFields,
    stopwatch: Stopwatch,
) -> tuple[JobRequest, JobDraft]:
    """Return the edited request and its draft. The jobs share a spec, and all or none run."""
    if jobs[0].live:
        request, draft = _prepare_running_edit(broker, jobs, changes)
        submissions.apply_callers_rules(broker, draft, caller, changes)
        return request, draft
    array_fields = _ARRAY_FIELDS & changes.keys()
    if array_fields:
        name = min(array_fields)
        message = f"{name} cannot be edited; cancel the job and submit or rerun it."
        raise refusal([Problem(field=name, message=message)])
    spec = jobs[0].spec
    request = await _revised_request(broker, spec, changes, omit={"hold"})
    draft = await submissions.prepare_draft(broker, request, spec.owner, stopwatch, spec.login)
    draft.indices = [job.array_index for job in jobs]
    draft.is_array = len(jobs) > 1
    draft.edit_of = jobs[0]
    draft.revises = spec
    draft.spec.timings = spec.timings
    draft.spec.rerun_of_array = spec.rerun_of_array
    submissions.apply_callers_rules(broker, draft, caller, changes)
    checkpoints.check_queued_edit(broker.writer.peek(), draft, jobs)
    return request, draft


async def commit_edit(
    broker: Broker, jobs: Sequence[Job], draft: JobDraft, changes: RequestFields
) -> list[int]:
    """Apply a prepared edit to the jobs that have not changed since, and return their ids."""
    field_names = sorted(changes.keys() - {"dry_run"})

    def change(cluster: Cluster) -> list[int]:
        unchanged = [
            job
            for job in jobs
            if cluster.jobs.get(job.id) is job
            and job.spec is draft.revises
            and bool(job.live) == draft.edits_running
            and not actions.why_not_allowed("edit", job, field_names, draft.caller)
        ]
        if not unchanged:
            return []
        if draft.edits_running:
            actions.check_running_edit(cluster, draft, unchanged)
            if not draft.ok:
                raise refusal(draft.problems)
            submission.edit_running(cluster, unchanged, draft, field_names)
        else:
            submissions.check_draft(broker, cluster, draft)
            submission.edit_queued(cluster, unchanged, draft, field_names)
        return [job.id for job in unchanged]

    return await broker.writer.write(change)


async def prepare_rerun(
    broker: Broker,
    caller: Caller,
    jobs: Sequence[Job],
    changes: RequestFields,
    stopwatch: Stopwatch,
    *,
    as_array: bool,
) -> tuple[JobRequest, JobDraft]:
    """Return the request and the draft that rerun jobs of one spec.

    Members of an array keep their indices, and so their sweep values, unless the changes give the
    array a new count or sweep.
    """
    spec = jobs[0].spec
    if spec.adopt_pid:
        raise Conflict(f"Job {jobs[0].id} was adopted, so its environment is unknown.")
    is_new_array = bool(_ARRAY_FIELDS & changes.keys())
    changes = dict(changes)
    # `resume` is no field of a request, so the model of a bulk action validates it.
    resume = validated(Selection, {"resume": changes.pop("resume", None) or False}).resume
    if resume and is_new_array:
        message = "A resumed job keeps its place in its array; leave out count and sweep."
        raise refusal([Problem(field="resume", message=message)])
    omit = {"hold", "not_before"}
    if is_new_array:
        omit |= _ARRAY_FIELDS
    request = await _revised_request(broker, spec, changes, omit)
    draft = await submissions.prepare_draft(broker, request, spec.owner, stopwatch, spec.login)
    if not is_new_array:
        draft.indices = [job.array_index for job in jobs]
        draft.is_array = as_array
        draft.spec.rerun_of_array = jobs[0].array_id or spec.rerun_of_array
    draft.rerun_of = jobs[0].id
    draft.revises = spec
    submissions.apply_callers_rules(broker, draft, caller, changes)
    if resume:
        await _prepare_resume(broker, draft, jobs)
    return request, draft


def _prepare_running_edit(
    broker: Broker, jobs: Sequence[Job], changes: RequestFields
) -> tuple[JobRequest, JobDraft]:
    """Validate only the changed fields, since the rest of a running job's request is settled."""
    request = validated(JobRequest, _minimal_fields(jobs[0].spec.request) | changes)
    return request, actions.draft_running_edit(
        broker.config.settings.presets, jobs, request, changes
    )


async def _prepare_resume(broker: Broker, draft: JobDraft, jobs: Sequence[Job]) -> None:
    """Make a rerun continue from the old jobs' files.

    For one job, its host is asked whether the files are still there. For many, each agent finds
    out when it starts the job.
    """
    probe_result = None
    if len(jobs) == 1 and jobs[0].state.is_final:
        host = checkpoints.host_with_files(jobs[0])
        if host:
            probe = Probe(id="", job_key=job_key(jobs[0]), account=draft.spec.login)
            probe_result = await broker.probes.ask_host(host, probe)
    checkpoints.plan_resume(draft, jobs, probe_result)


async def _revised_request(
    broker: Broker, spec: Spec, changes: RequestFields, omit: set[str]
) -> JobRequest:
    """Build a request from what the user gave for a spec, less `omit` and plus `changes`."""
    given = _fields_as_given(spec, broker.config.settings.presets, omit)
    if given.get("files") and "files" not in changes:
        given["files"] = await asyncio.to_thread(
            submissions.read_inline_files, broker.blobs, given["files"]
        )
    _check_erased_env(spec, given.get("env", {}), changes.get("env", {}))
    revised = given | changes
    cmd = changes.get("cmd")
    if isinstance(cmd, list) and cmd[:1] != spec.request.cmd[:1]:
        revised["script"] = changes.get("script")  # the old text belongs to another program
    for name in _MERGED_FIELDS:
        if isinstance(changes.get(name), dict):
            merged = given.get(name, {}) | _without_masked(changes[name])
            revised[name] = {key: value for key, value in merged.items() if value is not None}
    return validated(JobRequest, revised)


def _fields_as_given(spec: Spec, presets: Presets, omit: set[str]) -> RequestFields:
    """Return the fields that the user set, without what the preflight has merged into them."""
    request = spec.request
    given = request.model_dump(include=set(spec.given) - omit - {"env"})
    if "env" in spec.given - omit:
        given["env"] = request.env.copy()
    if "vram_gb" in given and given["vram_gb"] is None:
        given["vram_gb"] = "auto"
    if "cwd" in given and given["cwd"] is None:
        # Staged files replaced the folder that implied the project.
        given["project"] = request.project
    from_presets = presets.resolve(JobRequest(**_minimal_fields(request))).request
    for name, preset in from_presets.model_dump(include=set(_MERGED_FIELDS)).items():
        if name in given:
            given[name] = {
                key: value for key, value in given[name].items() if preset.get(key) != value
            }
    return given


def _minimal_fields(request: JobRequest) -> RequestFields:
    """Return the fields of the smallest valid request with the same project and profile."""
    return {"cmd": ["true"], "project": request.project, "profile": request.profile}


def _without_masked(values: RequestFields) -> RequestFields:
    """Drop the values that were read masked and sent back unchanged, which means "as before"."""
    return {name: value for name, value in values.items() if value != MASK}


def _check_erased_env(spec: Spec, old_env: RequestFields, new_env: object) -> None:
    """Refuse to reuse environment variables whose values retention has erased."""
    is_erased = spec.env_erased or lacks_values(spec.request.env)
    if not is_erased or not isinstance(new_env, dict):
        return
    if old_env.keys() - _without_masked(new_env).keys():
        message = (
            "The job's environment variables were erased some time after it ended; submit it as a "
            "new job, or set env to null (--no-env) to rerun it without them."
        )
        raise refusal([Problem(field="env", message=message)])
