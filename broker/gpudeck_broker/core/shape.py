"""Derives from a request what the scheduler and the estimator need: its shape and its traits.

A scheduling pass asks for these often, so each is computed once and cached in `Spec.derived`.
"""

from itertools import compress
from operator import attrgetter
from typing import NamedTuple

from gpudeck.command_parsing import command_kind
from gpudeck.models.request import JobRequest
from gpudeck_broker.core.compaction import shared
from gpudeck_broker.core.estimator import Traits
from gpudeck_broker.core.model import NO_ADJUSTMENTS, Adjustments, Job, Shape, Spec

_NEWER_AGENT_FIELDS = (
    "job_token",
    "input_from",
    "stop_on_nan",
    "warn_signal",
    "tty",
    "interactive",
    "script",
    "slurm",
)
"""The request fields that an agent honours only if it lists them in `HostFacts.features`."""
_newer_agent_values = attrgetter(*_NEWER_AGENT_FIELDS)


class GpuNeed(NamedTuple):
    """How many cards a request needs, and whether the cards may be shared."""

    gpus: int
    exclusive: bool


def gpu_need(request: JobRequest) -> GpuNeed:
    """Resolve the several ways in which a request can ask for GPUs.

    `gpus` asks for whole cards, and `vram_gb` alone for a share of one. Without either,
    `requires.gpu`, `exclusive`, a vendor or a model asks for one whole card. An explicit
    `exclusive` has the last word on sharing.
    """
    if request.gpus:
        need = GpuNeed(request.gpus, exclusive=True)
    elif request.vram_gb:
        need = GpuNeed(1, exclusive=False)
    elif request.requires.gpu or request.gpu_vendor or request.gpu_model or request.exclusive:
        need = GpuNeed(1, exclusive=True)
    else:
        return GpuNeed(0, exclusive=False)
    return need if request.exclusive is None else GpuNeed(need.gpus, request.exclusive)


def request_shape(
    request: JobRequest, *, lacking: frozenset[str] = frozenset(), spilled: bool = False
) -> Shape:
    """Return what a request needs from a host. The other arguments are fields of the shape."""
    need = gpu_need(request)
    pinned_host = _none_if_any(request.host_pin)
    return Shape(
        gpus=need.gpus,
        exclusive=need.exclusive,
        vram_gb=request.vram_gb if isinstance(request.vram_gb, int | float) else 0,
        cpus=request.cpus,
        ram_gb=request.ram_gb or 0,
        host=pinned_host if request.nodes == 1 else None,
        nodes=request.nodes,
        rank_hosts=(pinned_host,) if pinned_host and request.nodes > 1 else (),
        tags=shared(frozenset(request.requires.needs)),
        arch=_none_if_any(request.requires.arch),
        os=_none_if_any(request.requires.os),
        gpu_vendor=request.gpu_vendor,
        gpu_model=request.gpu_model,
        container=request.image is not None,
        lacking=lacking,
        spilled=spilled,
        features=shared(frozenset(compress(_NEWER_AGENT_FIELDS, _newer_agent_values(request)))),
    )


def shape_of(job: Job) -> Shape:
    """Return what a job's next attempt needs: its spec's shape, with the job's adjustments."""
    shape, adjustments = _spec_shape(job.spec), job.adjustments
    if adjustments is NO_ADJUSTMENTS:
        return shape
    return shape._replace(
        lacking=shape.lacking | adjustments.lacking,
        host=adjustments.required_host or shape.host,
        vram_gb=adjustments.vram_gb or shape.vram_gb,
        spilled=adjustments.spilled,
        rank_hosts=_rank_hosts(shape, adjustments),
    )


def traits_of(job: Job) -> Traits:
    """Return the features by which the estimator finds similar runs, before the job has a card."""
    spec = job.spec
    if spec.derived.traits is None:
        request = spec.request
        spec.derived.traits = Traits(
            owner=spec.owner,
            cmd=tuple(request.cmd),
            name=request.name,
            project=request.project,
            cwd=request.cwd,
            gpus=_spec_shape(spec).gpus * request.nodes,
            cpus=request.cpus,
            limit_s=request.max_wall_s,
            array_id=job.array_id,
        )
    return spec.derived.traits


def command_kind_of(spec: Spec) -> str:
    """Return the `command_kind` of a spec's command, which runs of the same program share."""
    if spec.derived.kind is None:
        spec.derived.kind = command_kind(spec.request.cmd)
    return spec.derived.kind


def _rank_hosts(shape: Shape, adjustments: Adjustments) -> tuple[str | None, ...]:
    """Tie each rank to the host with its files, and rank 0 also to the host that was asked for."""
    if not adjustments.rank_hosts:
        return shape.rank_hosts
    first, *others = adjustments.rank_hosts
    return (first or next(iter(shape.rank_hosts), None), *others)


def _spec_shape(spec: Spec) -> Shape:
    if spec.derived.shape is None:
        spec.derived.shape = shared(request_shape(spec.request, lacking=spec.lacking))
    return spec.derived.shape


def _none_if_any(value: str) -> str | None:
    return None if value == "any" else value
