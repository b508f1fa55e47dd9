"""Makes a draft of a request, and runs every check on it.

The checks of the request's own options are here. Those of its command line are in `command`, and
those that involve the workers in `hosts`.
"""

import math
import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gpudeck.models.base import Offer
from gpudeck.models.request import JobRequest
from gpudeck.models.slurm import array_task_ids
from gpudeck.submitting.slurm_script import sbatch_warnings
from gpudeck.units import format_duration, format_size
from gpudeck_broker.core import arrays, checkpoints
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import JobDraft
from gpudeck_broker.core.model import Job, Spec
from gpudeck_broker.core.preflight import hosts, multi_node
from gpudeck_broker.core.preflight.bookings import warn_of_bookings
from gpudeck_broker.core.preflight.command import check_command
from gpudeck_broker.core.preflight.dry_run import hypothetical_job
from gpudeck_broker.core.preflight.inputs import check_inputs
from gpudeck_broker.core.preflight.parents import check_parents, limit_parents
from gpudeck_broker.core.presets import Presets
from gpudeck_broker.core.shape import gpu_need, traits_of

AUTO_VRAM_HEADROOM = 1.15
_SHORT_COMMIT_CHARS = 7


def create_draft(cluster: Cluster, presets: Presets, request: JobRequest, owner: str) -> JobDraft:
    """Return a draft with a request's effective settings, ready for the agents to be probed."""
    resolved = presets.resolve(request)
    spec = Spec(0, "", owner, resolved.request, resolved.given, resolved.priority)
    count = request.array_count
    indices: Sequence[int | None] = range(count) if count else [None]
    if request.slurm and request.slurm.array:
        indices = array_task_ids(request.slurm.array)
    draft = JobDraft(
        spec,
        indices=indices,
        is_array=bool(count),
        sources=resolved.sources,
        problems=resolved.problems,
    )
    hosts.normalize_host_pin(cluster, draft)
    _warn_of_script_problems(draft, request)
    if spec.request.vram_gb == "auto":
        _choose_vram(cluster, draft)
    if spec.request.cwd and (request.files or request.snapshot or request.input_from):
        sent = "files or a snapshot" if request.files or request.snapshot else "inputs"
        draft.warn("cwd", f"With {sent}, the job runs in a private folder; cwd is ignored.")
        spec.request = spec.request.model_copy(update={"cwd": None})
    limit_parents(draft)
    return draft


def check_draft(cluster: Cluster, draft: JobDraft, max_queued: int) -> None:
    """Add every error and warning to a draft that has its parents and the agents' answers."""
    if draft.revises:
        _inherit_from(draft, draft.revises)
    check_command(draft)
    _check_conflicting_options(draft)
    _check_time_limit(draft)
    check_parents(draft)
    check_inputs(cluster, draft)
    _check_vram(cluster, draft)
    candidates = hosts.check_capacity(cluster, draft)
    if draft.resumes:
        checkpoints.check_resume(cluster, draft)
    hosts.check_files(cluster, draft, candidates)
    hosts.check_environment(draft)
    multi_node.check_nodes(cluster, draft)
    job = hypothetical_job(cluster, draft)
    _check_gpu_caps(cluster, draft, job)
    if cluster.bookings and draft.ok:
        warn_of_bookings(cluster, draft, job)
    if not draft.edit_of and len(cluster.jobs) + len(draft.indices) > max_queued:
        draft.refuse(
            None,
            f"The queue has {len(cluster.jobs):,} jobs, and its limit is {max_queued:,}; wait, "
            "cancel some jobs, or raise max_queued_jobs in the broker's config.",
        )


# Edits and reruns


def _inherit_from(draft: JobDraft, earlier: Spec) -> None:
    """Carry over from the earlier spec the meaning of what an edit or a rerun left alone.

    What the user changed is read by today's rules.
    """
    old, new = earlier.request, draft.spec.request
    draft.spec.plain_placeholders = earlier.plain_placeholders and new.cmd == old.cmd
    if new.literal_env and new.literal_env == old.literal_env:
        # A variable that has a new value was written for this job, so it is a template now.
        old_env = old.env.copy()
        inherited = [name for name in new.literal_env if new.env.get(name) == old_env.get(name)]
        draft.spec.request = new.model_copy(update={"literal_env": inherited})
    if draft.rerun_of and new.snapshot and new.snapshot == old.snapshot:
        draft.warn("snapshot", _old_code_warning(draft.rerun_of, old))
    if old.snapshot_root and new.snapshot_root and old.snapshot_root != new.snapshot_root:
        draft.warn(
            None,
            f"The new snapshot is of {new.snapshot_root}, but the first was of "
            f"{old.snapshot_root}; environment variables with paths in the first will not point "
            "to the job's copy.",
        )


def _old_code_warning(job_id: int, request: JobRequest) -> str:
    origin = ""
    if request.git_commit:
        changes = " with uncommitted changes" if request.git_dirty else ""
        origin = f" (commit {request.git_commit[:_SHORT_COMMIT_CHARS]}{changes})"
    return f"This rerun runs the old code: the files that were sent with job {job_id}{origin}."


# GPUs and their memory


def _choose_vram(cluster: Cluster, draft: JobDraft) -> None:
    """Replace `vram_gb="auto"` with what earlier runs needed or, without any, a whole card."""
    request = draft.spec.request
    draft.spec.request = request.model_copy(update={"vram_gb": None, "gpus": request.gpus or 1})
    peak_gb = _earlier_peak_vram_gb(cluster, draft)
    if peak_gb:
        draft.spec.request = request.model_copy(update={"vram_gb": _with_headroom(peak_gb)})
        draft.sources["vram_gb"] = f"earlier runs, which peaked at {format_size(peak_gb)}"
    else:
        draft.warn(
            "vram_gb", "No earlier run shows how much VRAM the job needs, so it gets a whole GPU."
        )
        draft.sources["gpus"] = "vram auto"


def _check_vram(cluster: Cluster, draft: JobDraft) -> None:
    """Warn of a share of a card that is missing, or far from what earlier runs needed."""
    need = gpu_need(draft.spec.request)
    asked_gb = draft.spec.request.vram_gb
    if need.gpus and not need.exclusive and not asked_gb:
        draft.warn(
            "vram_gb", "The job shares a GPU but reserves no VRAM; say how much it needs, like 16G."
        )
    if need.exclusive or not asked_gb or asked_gb == "auto":
        return
    peak_gb = _earlier_peak_vram_gb(cluster, draft)
    if not peak_gb:
        return
    is_wasteful = asked_gb > max(2 * peak_gb, peak_gb + 4)
    if asked_gb < peak_gb or is_wasteful:
        better_gb = _with_headroom(peak_gb)
        offer = Offer(label=f"Ask for {format_size(better_gb)}", changes={"vram_gb": better_gb})
        asked, peak = format_size(asked_gb), format_size(peak_gb)
        draft.warn(
            "vram_gb", f"The job asks for {asked}, but earlier runs peaked at {peak}.", [offer]
        )


def _check_gpu_caps(cluster: Cluster, draft: JobDraft, job: Job) -> None:
    """Warn of a job above a GPU cap. The job is still accepted, since the cap may be raised."""
    reason = cluster.scheduler.exceeds_cap_reason(job)
    if reason:
        fix = "Ask for fewer GPUs, or have the cap raised."
        draft.warn("gpus", f"The job can never start: it {reason}. {fix}", keep_on_job=True)


def _earlier_peak_vram_gb(cluster: Cluster, draft: JobDraft) -> float | None:
    job = hypothetical_job(cluster, draft)
    return cluster.estimator.peak_vram_gb(replace(traits_of(job), array_id=None))


def _with_headroom(peak_gb: float) -> float:
    """Return a peak with some headroom, rounded up to half a gigabyte."""
    return math.ceil(peak_gb * AUTO_VRAM_HEADROOM * 2) / 2


# The other options


def _warn_of_script_problems(draft: JobDraft, request: JobRequest) -> None:
    """Pass on what the client found in its own files, and check the files that were sent inline."""
    warnings = list(request.local_warnings)
    if request.files:
        warnings += sbatch_warnings(
            request.cmd, lambda path: request.files.get(posixpath.normpath(path))
        )
    for warning in warnings:
        draft.warn(None, warning)


def _check_conflicting_options(draft: JobDraft) -> None:
    """Refuse options that contradict each other, and warn of an output file that members share."""
    request = draft.spec.request
    needs_gpu = gpu_need(request).gpus > 0
    if needs_gpu and request.requires.gpu is False:
        draft.refuse(
            "requires.gpu",
            "The job asks for a GPU, but requires.gpu is false; remove one of the two.",
        )
    if needs_gpu and request.gpus == 0:
        draft.refuse(
            "gpus", "The job asks for a GPU or for VRAM, but gpus is 0; remove one of the two."
        )
    codes = [*set(request.success_codes), *set(request.retry_codes), *set(request.fail_codes)]
    repeated = [code for code, count in Counter(codes).items() if count > 1]
    if repeated:
        draft.refuse(
            "success_codes",
            f"Exit code {min(repeated)} is in more than one of the success, retry and fail codes; "
            "keep it in only one.",
        )
    if request.interactive and request.stop_on_nan and "stop_on_nan" in draft.spec.given:
        draft.refuse(
            "stop_on_nan",
            "The output of an interactive job is not scanned, so a NaN loss would not be noticed.",
        )
    if request.image and (request.script or request.slurm):
        draft.refuse(
            "image", "A batch job cannot have an image; start the container in its script."
        )
    shares_files = request.cwd and draft.is_array and not request.slurm
    for name, path in (("stdout", request.stdout), ("stderr", request.stderr)):
        if path and shares_files and not arrays.varies_by_member(request, path):
            draft.warn(name, f"Every member of the array writes to {path}; put {{i}} in the name.")


def _check_time_limit(draft: JobDraft) -> None:
    """Point out the options around the time limit that would have an unexpected effect."""
    request, limit_s = draft.spec.request, draft.spec.request.max_wall_s
    if request.warn_signal in ("KILL", "STOP"):
        draft.refuse("warn_signal", f"No job can handle SIG{request.warn_signal}; try USR1.")
    if limit_s is None and request.warn_signal:
        draft.warn("warn_signal", "The job has no time limit, so no warning signal is sent.")
    if limit_s is None and request.max_timeout_retries:
        draft.warn(
            "max_timeout_retries", "The job has no time limit, so timeout retries have no effect."
        )
    if "warn_before_s" in draft.spec.given and not request.warn_signal:
        draft.warn("warn_before_s", "No warning signal is set, so the warning time has no effect.")
    if limit_s and request.warn_signal and request.warn_before_s >= limit_s:
        notice, limit = format_duration(request.warn_before_s), format_duration(limit_s)
        text = (
            f"A warning {notice} ahead does not fit in a time limit of {limit}; the signal will be "
            "sent halfway through."
        )
        draft.warn("warn_before_s", text)
