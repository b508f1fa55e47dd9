"""The fit function's reasons as sentences."""

from collections import Counter

from gpudeck.models.preflight import CardVerdict, Reason
from gpudeck.models.worker import CardProcess
from gpudeck.units import format_duration, format_size, plural
from gpudeck_broker.core.model import Adjustments, Shape, Worker
from gpudeck_broker.core.scheduler.board import Cap
from gpudeck_broker.core.scheduler.budget import CardBudget
from gpudeck_broker.core.scheduler.fit import (
    Need,
    Never,
    NotNow,
    card_sizes,
    fitting_cards,
    free_ram_gb,
    missing_tags,
    never,
    not_now,
)
from gpudeck_broker.core.scheduler.fleet import Fleet
from gpudeck_broker.core.scheduler.lanes import LaneKey
from gpudeck_broker.core.scheduler.room import Room

_MOST_NAMED = 4
_AMOUNTS = ("gpus", "vram", "cpus", "ram")


def never_reasons(need: Need, room: Room) -> list[Reason]:
    return [Reason(code=code, text=_never(code, need, room)) for code in never(need, room.frame)]


def wait_reasons(shape: Shape, room: Room, worker: Worker) -> list[Reason]:
    codes = not_now(shape, room, fitting_cards(shape, room))
    return [Reason(code=code, text=_not_now(code, shape, room, worker)) for code in codes]


def cap_reason(cap: Cap, key: LaneKey) -> Reason:
    kind, most = cap
    if kind == "array":
        text = f"its array runs at most {most} at a time"
    elif kind == "failures":
        text = f"{most} of its array failed or wait for a retry; retries go first"
    else:
        text = f"{_capped(cap, key)} is at the cap of {plural(most, 'GPU')}"
    return Reason(code="cap", text=text)


def above_cap_reason(cap: Cap, key: LaneKey, gpus: float) -> Reason:
    needs = plural(round(gpus, 2), "GPU")
    return Reason(code="cap", text=f"needs {needs}, and {_capped(cap, key)} has a cap of {cap[1]}")


def _capped(cap: Cap, key: LaneKey) -> str:
    return key.owner if cap[0] == "owner" else f"project {key.project}"


def reserved_reason(job_id: int, shape: Shape, holder: Shape) -> Reason:
    what = "cards are" if shape.gpus and holder.gpus else "room is"
    return Reason(code="reserved", text=f"{what} reserved for job {job_id}")


def saved_on_reason(saved: Adjustments) -> Reason:
    """Say why a job that is tied to one host cannot run on the others."""
    what = "its files are" if saved.files_only else "its checkpoint is"
    return Reason(code="host", text=f"{what} on {saved.resume_on}")


def waits_for_files(saved: Adjustments, need: Need, fleet: Fleet, worker: Worker | None) -> str:
    """Name the host that a job waits for, what the job has there, and why it cannot start."""
    host = saved.resume_on
    waits = f"waits for {host}, which has its {'files' if saved.files_only else 'checkpoint'}"
    if worker is None:
        return f"{waits} but is not a known worker"
    room = fleet.rooms[worker.host]
    if reasons := never_reasons(need, room):
        return f"{waits} but can never run it: {reasons[0].text}"
    if not room.frame.open:
        return f"{waits} and is {_closed_as(worker)}"
    if not fleet.emptied.spots(need):
        # Our own jobs are not the obstacle: it is a fault, a drained card or an outside process.
        obstacles = wait_reasons(need.shape, fleet.emptied[worker.host], worker)
        return f"{waits} but cannot run it now: {obstacles[0].text}"
    return f"{waits} and is busy"


def nowhere(need: Need, fleet: Fleet) -> str:
    """Why no host could ever run it, from the host that comes closest."""
    if not fleet.rooms:
        return "no worker has joined yet"
    if (pin := need.shape.host) and pin not in fleet.rooms:
        return f"no worker can ever run it: none is named {pin}"

    def distance(room: Room) -> tuple[int, int, float]:
        sizes = card_sizes(need.shape, room.frame.site)
        faults = len(list(never(need, room.frame)))
        return faults, -min(len(sizes), need.shape.gpus), -max(sizes, default=0)

    room = fleet.rooms[pin] if pin else min(fleet.rooms.values(), key=distance)
    return f"no worker can ever run it: {never_reasons(need, room)[0].text}"


def shortage(shape: Shape, rooms: list[Room], workers: dict[str, Worker]) -> str:
    """What is missing on the host that comes closest, of those that could run it."""

    def distance(room: Room) -> tuple[bool, int, float, float]:
        cards = fitting_cards(shape, room)
        missing = max(shape.gpus - len(cards), 0)
        return not room.frame.open, missing, -_most_free_gb(room) if missing else 0, -room.cpus

    room = min(rooms, key=distance)
    reasons = wait_reasons(shape, room, workers[room.frame.host])
    if not reasons:
        return "about to start"
    # Other hosts may have room, so a shortage on the one host that it may use must name that host.
    unnamed = shape.host and len(workers) > 1 and reasons[0].code in _AMOUNTS
    return f"pinned to {shape.host}: {reasons[0].text}" if unnamed else reasons[0].text


def card_verdicts(
    shape: Shape, room: Room, budgets: list[CardBudget], worker: Worker
) -> list[CardVerdict]:
    fitting = fitting_cards(shape, room)
    sizes = card_sizes(shape, room.frame.site)
    verdicts = []
    for at, (budget, size_gb) in enumerate(zip(budgets, sizes, strict=False)):
        card, fits = budget.reading, at in fitting and not worker.reading.gpu_fault
        state = _card_state(shape, budget, size_gb, worker, fits=fits)
        text = "; ".join([state, *_holders(budget)])
        verdicts.append(CardVerdict(index=card.index, model=card.model, fits=fits, text=text))
    return verdicts


def _never(code: Never, need: Need, room: Room) -> str:
    shape, site, host = need.shape, room.frame.site, room.frame.host
    sizes = sorted(card_sizes(shape, site), reverse=True)
    cards = "one card" if shape.gpus == 1 else f"each of {shape.gpus} cards"
    largest = ", ".join(format_size(max(size, 0)) for size in sizes[: shape.gpus] if size < 1e12)
    limit = format_duration(site.slurm.limit_s) if site.slurm and code == "time" else ""
    return {
        "host": f"it is pinned to {shape.host}",
        "slurm": f"{host} is Slurm, and takes only jobs that are pinned to it or allowed to spill",
        "tag": f"{host} lacks the tag {', '.join(missing_tags(shape, site))}",
        "arch": f"needs {shape.arch}; {host} is {site.arch}",
        "os": f"needs {shape.os}; {host} runs {site.os}",
        "container": f"{host} has no container runtime",
        "lacking": f"{host} lacks its folder or program",
        "cpus": f"needs {plural(shape.cpus, 'CPU')}; {host} has {site.cpus:g}",
        "ram": f"needs {format_size(shape.ram_gb)} of RAM; {host} has {format_size(site.ram_gb)}",
        "gpus": f"needs {plural(shape.gpus, 'card')}; {host} has {len(sizes) or 'none'}",
        "vram": f"needs {format_size(shape.vram_gb)} on {cards}; {host} has at most {largest}",
        "time": f"its time limit is {format_duration(need.limit_s)}; {host} allows {limit}",
    }[code]


def _not_now(code: NotNow, shape: Shape, room: Room, worker: Worker) -> str:
    host, vram = worker.host, format_size(shape.vram_gb)
    count = len(fitting_cards(shape, room))
    free = f"{count or 'none'} {'are' if count > 1 else 'is'} free"
    size = f" of {vram}" if shape.vram_gb else ""
    most = f"the most free is {format_size(_most_free_gb(room))}"
    cpus, ram = max(round(room.cpus, 2), 0), format_size(max(free_ram_gb(room), 0))
    return {
        "closed": f"{host} is {_closed_as(worker)}",
        "pending": f"{host} already has {plural(room.pending, 'job')} pending in Slurm",
        "gpu_fault": f"the cards of {host} cannot be used: {worker.reading.gpu_fault}",
        "gpus": f"needs {plural(shape.gpus, 'whole card')}{size}; {free}",
        "vram": f"needs {vram} on one card; {most}"
        if shape.gpus == 1
        else f"needs {vram} on each of {shape.gpus} cards; {free}",
        "cpus": f"needs {plural(shape.cpus, 'CPU')}; {cpus or 'none':} free".replace(".0 ", " "),
        "ram": f"needs {format_size(shape.ram_gb)} of RAM; {ram} is free",
    }[code]


def _closed_as(worker: Worker) -> str:
    if worker.state != "online":
        return worker.state
    return "joining" if worker.drain_reason is None else "draining"


def _most_free_gb(room: Room) -> float:
    cards = zip(room.frame.cards, room.free_gb, room.locks, strict=True)
    return max([0, *(gb for card, gb, locks in cards if card.open and not locks)])


def _card_state(
    shape: Shape, budget: CardBudget, size_gb: float, worker: Worker, *, fits: bool
) -> str:
    free = f"{format_size(budget.free_gb)} free"
    if budget.reading.lost is not None:
        return f"lost: {budget.reading.lost}"
    if budget.reading.uuid in worker.drained_cards:
        return "draining"
    if fits or not shape.gpus or worker.reading.gpu_fault:
        return free
    if size_gb < shape.vram_gb:
        return f"too small: {format_size(budget.total_gb)}"
    if shape.exclusive and not budget.whole:
        return "not whole"
    wanted_gb = shape.vram_gb + (shape.ram_gb if budget.reading.unified else 0)
    return f"{free}, {format_size(max(wanted_gb - budget.free_gb, 0))} short"


def _holders(budget: CardBudget) -> list[str]:
    charges = dict(budget.charges)
    texts = []
    for attempt in budget.attempts:
        whole = attempt.task.claim.exclusive and budget.reading.uuid in attempt.task.claim.cards
        amount = "all of it" if whole else format_size(charges.get(attempt.key))
        texts.append(f"job {attempt.job.id} ({attempt.job.spec.owner}) holds {amount}")
    if len(budget.keys) > len(budget.attempts):
        texts.append("a job that this broker does not know holds some")
    outsiders = Counter({_outsider(p): p.vram_gb or 0 for p in budget.outsiders})
    texts += [
        f"{who} holds {format_size(gb) if gb else 'an unknown amount'}"
        for who, gb in outsiders.most_common(_MOST_NAMED)
    ]
    if not outsiders and not budget.clean:
        texts.append(f"outside processes hold {format_size(budget.outside_gb)}")
    return texts


def _outsider(process: CardProcess) -> str:
    return f"{process.name or 'process'} (pid {process.pid}, {process.user or 'unknown owner'})"
