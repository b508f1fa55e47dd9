"""What a job needs from a host. Jobs of one shape fit, or fail to fit, alike."""

from dataclasses import replace

from gpudeck.command_parsing import command_kind
from gpudeck.models.request import JobRequest
from gpudeck_broker.core.estimator import Traits
from gpudeck_broker.core.model import NO_ADJUSTMENTS, Job, Shape, Spec


def cards_asked(request: JobRequest) -> tuple[int, bool]:
    """How many cards, and whether they are the job's alone."""
    if request.gpus:
        count, whole = request.gpus, True
    elif request.vram_gb:
        count, whole = 1, False
    else:
        count, whole = int(bool(request.requires.gpu or request.exclusive)), True
    return count, bool(count) and (whole if request.exclusive is None else request.exclusive)


def request_shape(request: JobRequest) -> Shape:
    gpus, exclusive = cards_asked(request)
    return Shape(
        gpus=gpus,
        exclusive=exclusive,
        vram_gb=request.vram_gb if isinstance(request.vram_gb, int | float) else 0,
        cpus=request.cpus,
        ram_gb=request.ram_gb or 0,
        host=_unless_any(request.host_pin),
        tags=frozenset(request.requires.needs),
        arch=_unless_any(request.requires.arch),
        os=_unless_any(request.requires.os),
        container=request.image is not None,
    )


def shape_of(job: Job) -> Shape:
    shape, learned = _spec_shape(job.spec), job.adjustments
    if learned is NO_ADJUSTMENTS:
        return shape
    return replace(
        shape,
        lacking=shape.lacking | learned.lacking,
        host=learned.required_host or shape.host,
        vram_gb=learned.vram_gb or shape.vram_gb,
        spilled=learned.spilled,
    )


def traits_of(job: Job) -> Traits:
    """What the estimator knows a job by, before it has a card."""
    spec = job.spec
    if spec.derived.traits is None:
        request = spec.request
        spec.derived.traits = Traits(
            owner=spec.owner,
            cmd=tuple(request.cmd),
            name=request.name,
            project=request.project,
            cwd=request.cwd,
            gpus=_spec_shape(spec).gpus,
            cpus=request.cpus,
            limit_s=request.max_wall_s,
            array_id=job.array_id,
        )
    return spec.derived.traits


def kind_of(spec: Spec) -> str:
    if spec.derived.kind is None:
        spec.derived.kind = command_kind(spec.request.cmd)
    return spec.derived.kind


def _spec_shape(spec: Spec) -> Shape:
    if spec.derived.shape is None:
        spec.derived.shape = replace(request_shape(spec.request), lacking=spec.lacking)
    return spec.derived.shape


def _unless_any(value: str) -> str | None:
    return None if value == "any" else value
