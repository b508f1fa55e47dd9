"""Finds every fault of a request at once."""

import math
import posixpath
from dataclasses import replace

from gpudeck import limits
from gpudeck.models.base import Offer
from gpudeck.models.request import JobRequest
from gpudeck.submitting.slurm_script import sbatch_warnings
from gpudeck.units import format_duration, format_size
from gpudeck_broker.core import arrays, checkpoints, dependencies
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import Draft
from gpudeck_broker.core.model import Spec
from gpudeck_broker.core.preflight.answer import check_caps, stand_in
from gpudeck_broker.core.preflight.command import check_command
from gpudeck_broker.core.preflight.environment import check_environment
from gpudeck_broker.core.preflight.files import check_files
from gpudeck_broker.core.preflight.hosts import check_hosts, match_pin
from gpudeck_broker.core.preflight.revision import carry_over
from gpudeck_broker.core.presets import Presets
from gpudeck_broker.core.shape import cards_asked, traits_of

AUTO_VRAM_HEADROOM = 1.15


def begin(cluster: Cluster, presets: Presets, request: JobRequest, owner: str) -> Draft:
    """Settles the effective settings."""
    resolved = presets.resolve(request)
    spec = Spec(0, "", owner, resolved.request, resolved.given, resolved.priority)
    count = request.array_count
    indices = range(count) if count else [None]
    draft = Draft(spec, indices, bool(count), resolved.sources, resolved.problems)
    match_pin(cluster, draft)
    _warn_of_files(draft, request)
    if spec.request.vram_gb == "auto":
        _choose_vram(cluster, draft)
    if spec.request.cwd and (request.files or request.snapshot):
        draft.warn("cwd", "With files or a snapshot it runs in a private folder; cwd is not used.")
        spec.request = spec.request.model_copy(update={"cwd": None})
    if dependencies.too_many(request):
        draft.refuse("depends_on", f"A job can have at most {limits.DEPENDENCIES:,} parents.")
        spec.request = spec.request.model_copy(update={"depends_on": []})
    return draft


def review(cluster: Cluster, draft: Draft, max_queued: int) -> None:
    """Adds to `draft.problems`, once it has its parents and the agents' answers."""
    if draft.revises:
        carry_over(draft, draft.revises)
    check_command(draft)
    _check_settings(draft)
    _check_time_limit(draft)
    _check_parents(draft)
    _check_vram(cluster, draft)
    hosts = check_hosts(cluster, draft)
    check_caps(cluster, draft)
    if draft.resumes:
        checkpoints.check_resume(cluster, draft)
    check_files(cluster, draft, hosts)
    check_environment(draft)
    if not draft.edit_of and len(cluster.jobs) + len(draft.indices) > max_queued:
        draft.refuse(
            None,
            f"The queue holds {len(cluster.jobs):,} jobs and may hold {max_queued:,}; wait, "
            "cancel some, or raise max_queued_jobs in the broker's config.",
        )


def _warn_of_files(draft: Draft, request: JobRequest) -> None:
    """Pass on what the client found in its files, and check the inline ones."""
    found = list(request.local_warnings)
    if request.files:
        found += sbatch_warnings(request.cmd, lambda p: request.files.get(posixpath.normpath(p)))
    for warning in found:
        draft.warn(None, warning)


def _peak_vram(cluster: Cluster, draft: Draft) -> float | None:
    job = stand_in(cluster, draft)
    return cluster.estimator.peak_vram_gb(replace(traits_of(job), array_id=None))


def _with_headroom(peak_gb: float) -> float:
    return math.ceil(peak_gb * AUTO_VRAM_HEADROOM * 2) / 2


def _choose_vram(cluster: Cluster, draft: Draft) -> None:
    request = draft.spec.request
    draft.spec.request = request.model_copy(update={"vram_gb": None, "gpus": request.gpus or 1})
    if peak := _peak_vram(cluster, draft):
        draft.spec.request = request.model_copy(update={"vram_gb": _with_headroom(peak)})
        draft.sources["vram_gb"] = f"earlier runs, which peaked at {format_size(peak)}"
    else:
        draft.warn("vram_gb", "No earlier run tells its VRAM, so this one gets a whole card.")
        draft.sources["gpus"] = "vram auto"


def _check_vram(cluster: Cluster, draft: Draft) -> None:
    request = draft.spec.request
    gpus, whole = cards_asked(request)
    asked = request.vram_gb
    if gpus and not whole and not asked:
        draft.warn("vram_gb", "It shares a card but reserves none of it; give its VRAM.")
    if whole or not asked or asked == "auto" or not (peak := _peak_vram(cluster, draft)):
        return
    if peak > asked or asked > max(2 * peak, peak + 4):
        better = _with_headroom(peak)
        offer = Offer(label=f"Ask for {format_size(better)}", changes={"vram_gb": better})
        text = f"It asks for {format_size(asked)}, but earlier runs peaked at {format_size(peak)}."
        draft.warn("vram_gb", text, [offer])


def _check_settings(draft: Draft) -> None:
    request = draft.spec.request
    if request.requires.gpu is False and cards_asked(request)[0]:
        draft.refuse("requires.gpu", "It asks for a GPU, but requires.gpu is false; drop one.")
    if request.gpus == 0 and cards_asked(request)[0]:
        draft.refuse("gpus", "It asks for a card or for VRAM, but gpus is 0; drop one.")
    codes = [*set(request.success_codes), *set(request.retry_codes), *set(request.fail_codes)]
    if twice := sorted({code for code in codes if codes.count(code) > 1}):
        draft.refuse("success_codes", f"Exit code {twice[0]} is in two lists; keep it in one.")
    for name in ("stdout", "stderr"):
        path = getattr(request, name)
        if path and request.cwd and draft.is_array and not arrays.varies(request, path):
            draft.warn(name, f"Every member writes to {path}; put {{i}} in the name.")


def _check_time_limit(draft: Draft) -> None:
    """Point out the options around the time limit that would not do what they seem to."""
    request, limit_s = draft.spec.request, draft.spec.request.max_wall_s
    if request.warn_signal in ("KILL", "STOP"):
        draft.refuse("warn_signal", f"No job can handle SIG{request.warn_signal}; try USR1.")
    if limit_s is None and request.warn_signal:
        draft.warn("warn_signal", "The job has no time limit, so no warning signal is sent.")
    if limit_s is None and request.max_timeout_retries:
        draft.warn("max_timeout_retries", "The job has no time limit to be requeued at.")
    if "warn_before_s" in draft.spec.given and not request.warn_signal:
        draft.warn("warn_before_s", "No warning signal is named, so none is sent.")
    if limit_s and request.warn_signal and request.warn_before_s >= limit_s:
        notice, limit = format_duration(request.warn_before_s), format_duration(limit_s)
        text = f"A notice of {notice} does not fit a limit of {limit}; the signal comes half way."
        draft.warn("warn_before_s", text)


def _check_parents(draft: Draft) -> None:
    if unknown := draft.parents.unknown():
        names = ", ".join(unknown[:10])
        draft.refuse("depends_on", f"It depends on {names}, but there is no such job.")
    elif draft.edit_of and _has_later_parent(draft):
        draft.refuse("depends_on", "A job can depend only on jobs submitted before it.")
    elif outcome := dependencies.doom(draft.spec.request, draft.parents):
        drop = [Offer(label="Drop its dependencies", changes={"depends_on": None})]
        if draft.rerun_of or draft.edit_of:
            fix = f"Rerun job {outcome.cause_id} with --chain, or drop the dependency."
            draft.refuse("depends_on", f"{outcome.detail} {fix}", drop)
        else:
            draft.warn("depends_on", f"{outcome.detail} It will be cancelled at once.", drop)


def _has_later_parent(draft: Draft) -> bool:
    """Parents that are always older can never form a circle."""
    assert draft.edit_of
    first = draft.edit_of.array_id or draft.edit_of.id
    return any(n >= first for n in (*draft.parents.jobs, *draft.parents.arrays))
