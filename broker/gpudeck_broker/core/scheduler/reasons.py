"""The wording of why a job waits, and of the verdict on each host and card."""

from collections import Counter
from collections.abc import Iterable

from gpudeck.models.preflight import CardVerdict, HostVerdict, Reason
from gpudeck.models.worker import CardProcess
from gpudeck.units import format_duration, format_size, plural
from gpudeck_broker.core.model import Adjustments, Job, Shape, Worker
from gpudeck_broker.core.scheduler.budgets import CardBudget
from gpudeck_broker.core.scheduler.capacity import (
    HostCapacity,
    HostInventory,
)
from gpudeck_broker.core.scheduler.card_kinds import (
    describe_cards,
    describe_vendor_mismatch,
    suitable_cards,
)
from gpudeck_broker.core.scheduler.fit import (
    Candidate,
    Demand,
    PermanentObstacle,
    TemporaryObstacle,
    available_ram_gb,
    fitting_cards,
    max_vram_per_card,
    missing_tags,
    permanent_obstacles,
    suitable_vram_gb,
    temporary_obstacles,
)
from gpudeck_broker.core.scheduler.fleet_capacity import FleetCapacity
from gpudeck_broker.core.scheduler.host_groups import by_network, network_of
from gpudeck_broker.core.scheduler.queue import SubqueueKey
from gpudeck_broker.core.scheduler.reservations import Reservation
from gpudeck_broker.core.scheduler.state import Cap

_MAX_OUTSIDE_PROCESSES_NAMED = 4
# A card whose size is not known counts as infinite, and is left out of a message.
_UNKNOWN_SIZE_GB = 1e12
NEVER_PREFIX = "no worker can ever run it: "


# Wait reasons


def closest_to_room(shape: Shape, eligible: Iterable[HostCapacity]) -> HostCapacity:
    """Return the host that comes closest to having the cards for a job."""

    def distance(capacity: HostCapacity) -> tuple[bool, int, float, float]:
        missing_cards = max(shape.gpus - len(fitting_cards(shape, capacity)), 0)
        free_gb = _most_free_vram_gb(capacity) if missing_cards else 0
        return not capacity.inventory.schedulable, missing_cards, -free_gb, -capacity.free_cpus

    return min(eligible, key=distance)


def describe_shortage(shape: Shape, closest: HostCapacity, workers: dict[str, Worker]) -> str:
    """Say what is missing on the host that is `closest_to_room`."""
    reasons = temporary_reasons(shape, closest, workers[closest.inventory.host])
    if not reasons:
        return "about to start"
    reason = reasons[0]
    # Other hosts may have room, so a shortage on the one host that a job may use must name it.
    if shape.host and len(workers) > 1 and reason.code in ("gpus", "vram", "cpus", "ram"):
        return f"pinned to {shape.host}: {reason.text}"
    return reason.text


def describe_no_eligible_host(demand: Demand, fleet: FleetCapacity) -> str:
    """Say why no host could ever run a job, going by the host that comes closest."""
    shape, capacities = demand.shape, fleet.capacities
    if not capacities:
        return "no worker has joined yet"
    if shape.host and shape.host not in capacities:
        return f"{NEVER_PREFIX}none is named {shape.host}"

    def distance(capacity: HostCapacity) -> tuple[int, int, float]:
        sizes = max_vram_per_card(shape, capacity.inventory.spec)
        obstacles = list(permanent_obstacles(demand, capacity.inventory))
        return len(obstacles), -min(len(sizes), shape.gpus), -max(sizes, default=0)

    closest = capacities[shape.host] if shape.host else min(capacities.values(), key=distance)
    return f"{NEVER_PREFIX}{permanent_reasons(demand, closest)[0].text}"


def describe_host_shortage(
    job: Job, demand: Demand, fleet: FleetCapacity, workers: dict[str, Worker]
) -> str:
    """Say why a multi-node job does not fit as a whole."""
    shape = demand.shape
    eligible = [fleet.capacities[host].inventory for host in fleet.eligible_hosts(demand)]
    if not eligible and not fleet.able_hosts(demand):
        return describe_no_eligible_host(demand, fleet)
    if not eligible:
        return f"{NEVER_PREFIX}{describe_too_few_hosts(demand, fleet)}"
    with_room = fleet.capacities.candidates(demand)
    for rank, host in enumerate(shape.rank_hosts):
        if host and host not in with_room:
            is_open = fleet.capacities[host].inventory.schedulable
            state = "busy" if is_open else _unschedulable_state(workers[host])
            if job.adjustments.host_with_files(rank):
                return f"waits for {host}, which has the files of rank {rank} and is {state}"
            return f"rank {rank} is pinned to {host}, which is {state}"
    networks = by_network(shape, eligible).values()
    most = max(sum(each.host in with_room for each in network) for network in networks)
    where = f" {_what_hosts_must_share(eligible)}" if len(networks) > 1 else ""
    have_room = f"{most} have room" if most > 1 else f"{most or 'none'} has room"
    text = f"needs {shape.nodes} hosts at once{where}; {have_room}"
    closed = sum(not inventory.schedulable for inventory in eligible)
    return f"{text}, and {closed} cannot take jobs now" if closed else text


def describe_too_few_hosts(
    demand: Demand, fleet: FleetCapacity, beside: HostInventory | None = None
) -> str:
    """Say why no set of hosts, or none that includes `beside`, could run a multi-node job."""
    shape, capacities = demand.shape, fleet.capacities
    for rank, host in enumerate(shape.rank_hosts):
        if host and host not in capacities:
            return f"rank {rank} needs {host}, which is not a known worker"
        reasons = permanent_reasons(demand, capacities[host]) if host else []
        if reasons:
            return f"rank {rank} needs {host}; {reasons[0].text}"
    able = fleet.able_hosts(demand)
    if len(able) < shape.nodes:
        return f"needs {shape.nodes} hosts; only {len(able)} could run it"
    needs = f"needs {shape.nodes} hosts {_what_hosts_must_share(able)}"
    members = [capacities[host].inventory for host in shape.rank_hosts if host]
    members += [beside] if beside else []
    for member in members:
        if network_of(shape, member) != network_of(shape, members[0]):
            return f"{needs}; {member.host} is not in the same group as {members[0].host}"
    networks = by_network(shape, able)
    if not members:
        return f"{needs}; the largest such group has {max(map(len, networks.values()))}"
    count = len(networks[network_of(shape, members[0])])
    return f"{needs}; the group of {members[0].host} has {count}"


def _what_hosts_must_share(hosts: list[HostInventory]) -> str:
    """Name what divides some hosts into groups that cannot run a job together."""
    if len({inventory.spec.network for inventory in hosts}) > 1:
        return "on one network"
    return "with GPUs from one vendor"


def describe_wait_for_files(
    adjustments: Adjustments, demand: Demand, fleet: FleetCapacity, worker: Worker | None
) -> str:
    """Name the host that a job waits for, what the job has there, and why it cannot start."""
    saved = "files" if adjustments.files_only else "checkpoint"
    waits = f"waits for {adjustments.resume_on}, which has its {saved}"
    if worker is None:
        return f"{waits} but is not a known worker"
    capacity = fleet.capacities[worker.host]
    reasons = permanent_reasons(demand, capacity)
    if reasons:
        return f"{waits} but can never run it: {reasons[0].text}"
    if not capacity.inventory.schedulable:
        return f"{waits} and is {_unschedulable_state(worker)}"
    if not fleet.when_empty.candidates(demand):
        # Our own jobs are not the obstacle: it is a fault, a drained card or an outside process.
        reasons = temporary_reasons(demand.shape, fleet.when_empty[worker.host], worker)
        return f"{waits} but cannot run it now: {reasons[0].text}"
    return f"{waits} and is busy"


def describe_wait_for_reservation(job: Job, shape: Shape, reservation: Reservation) -> str:
    """Name the job for which the host that a job fits is reserved."""
    text = reservation_reason(shape, reservation).text
    if job.adjustments.required_host:
        return f"{saved_files_reason(job.adjustments).text}, where {text}"
    return text


def describe_full_cap(cap: Cap, key: SubqueueKey) -> str:
    """Say which cap is full."""
    if cap.kind == "array":
        return f"its array runs at most {cap.limit} at a time"
    if cap.kind == "failures":
        return f"{cap.limit} of its array's members failed or await a retry; retries go first"
    return f"{cap_holder(cap, key)} is at the cap of {plural(cap.limit, 'GPU')}"


def cap_holder(cap: Cap, key: SubqueueKey) -> str:
    """Name the owner or project that a cap applies to."""
    return key.owner if cap.kind == "owner" else f"project {key.project}"


# Verdicts on a host


def now_verdict(candidate: Candidate, capacity: HostCapacity) -> HostVerdict:
    """Return the verdict on a host where a job would start."""
    inventory = capacity.inventory
    indices = [inventory.cards[position].gpu_index for position in candidate.cards]
    summary = "goes to Slurm now" if inventory.spec.slurm else "runs now"
    if indices:
        noun = "GPU" if len(indices) == 1 else "GPUs"
        summary += f" on {noun} {', '.join(map(str, indices))}"
    return HostVerdict(host=inventory.host, verdict="now", summary=summary, gpu_indices=indices)


def never_verdict(host: str, reasons: list[Reason]) -> HostVerdict:
    """Return the verdict on a host that could never run a job."""
    return HostVerdict(host=host, verdict="never", summary=join_reasons(reasons), reasons=reasons)


def join_reasons(reasons: list[Reason]) -> str:
    """Join reasons into a verdict's summary."""
    return ". ".join(reason.text for reason in reasons)


def reservation_reason(shape: Shape, reservation: Reservation) -> Reason:
    """Say that what a job needs of a host is reserved for another."""
    subject = "GPUs are" if shape.gpus and reservation.demand.shape.gpus else "capacity is"
    return Reason(code="reserved", text=f"{subject} reserved for job {reservation.job.id}")


def saved_files_reason(adjustments: Adjustments) -> Reason:
    """Say why a job that is tied to one host cannot run on the others."""
    subject = "its files are" if adjustments.files_only else "its checkpoint is"
    return Reason(code="host", text=f"{subject} on {adjustments.resume_on}")


def permanent_reasons(demand: Demand, capacity: HostCapacity) -> list[Reason]:
    """Word each permanent obstacle on a host."""
    return [
        Reason(code=code, text=_describe_permanent(code, demand, capacity))
        for code in permanent_obstacles(demand, capacity.inventory)
    ]


def temporary_reasons(shape: Shape, capacity: HostCapacity, worker: Worker) -> list[Reason]:
    """Word each temporary obstacle on a host."""
    return [
        Reason(code=code, text=_describe_temporary(code, shape, capacity, worker))
        for code in temporary_obstacles(shape, capacity, fitting_cards(shape, capacity))
    ]


def _describe_permanent(code: PermanentObstacle, demand: Demand, capacity: HostCapacity) -> str:
    shape, spec, host = demand.shape, capacity.inventory.spec, capacity.inventory.host
    sizes = sorted(suitable_vram_gb(shape, spec), reverse=True)
    cards = "one GPU" if shape.gpus == 1 else f"each of {shape.gpus} GPUs"
    known_sizes = [size_gb for size_gb in sizes[: shape.gpus] if size_gb < _UNKNOWN_SIZE_GB]
    largest = ", ".join(format_size(max(size_gb, 0)) for size_gb in known_sizes)
    asked = format_duration(demand.time_limit_s)
    allowed = format_duration(spec.slurm.time_limit_s) if spec.slurm and code == "time" else ""
    slices = " besides its MIG slices" if len(sizes) < len(spec.card_models) else ""
    unknown_features = ", ".join(sorted(shape.features - spec.features))
    return {
        "host": f"the job is pinned to {shape.host}",
        "slurm": (
            f"{host} is a Slurm partition, used only by jobs that are pinned to it or have "
            "--spill-after"
        ),
        "multi_node": (
            f"{host} is a Slurm partition, where gpudeck cannot run multi-node jobs"
            if spec.slurm
            else f"the agent on {host} is too old for multi-node jobs"
        ),
        "tag": f"{host} lacks the tag {', '.join(missing_tags(shape, spec))}",
        "arch": f"needs {shape.arch}; {host} is {spec.arch}",
        "os": f"needs {shape.os}; {host} runs {spec.os}",
        "container": f"{host} has no container runtime",
        "feature": (
            f"{host} is a Slurm partition, which cannot run a job with {unknown_features}"
            if spec.slurm and shape.features & {"tty", "interactive", "script", "slurm"}
            else f"the agent on {host} is too old for {unknown_features}"
        ),
        "lacking": f"{host} lacks the job's folder, program or account",
        "cpus": f"needs {plural(shape.cpus, 'CPU')}; {host} has {spec.cpus:g}",
        "ram": f"needs {format_size(shape.ram_gb)} of RAM; {host} has {format_size(spec.ram_gb)}",
        "gpus": f"needs {plural(shape.gpus, 'GPU')}; {host} has {len(sizes) or 'none'}{slices}",
        "gpu_vendor": describe_vendor_mismatch(shape, host, spec),
        "gpu_model": f"needs {shape.gpus} × {shape.gpu_model}; {host} {describe_cards(spec)}",
        "vram": f"needs {format_size(shape.vram_gb)} on {cards}; {host} has at most {largest}",
        "time": f"the job's time limit is {asked}; {host} allows {allowed}",
    }[code]


def _describe_temporary(
    code: TemporaryObstacle, shape: Shape, capacity: HostCapacity, worker: Worker
) -> str:
    host = worker.host
    if code == "closed":
        return f"{host} is {_unschedulable_state(worker)}"
    if code == "pending":
        return f"{host} already has {plural(capacity.pending_in_slurm, 'job')} pending in Slurm"
    if code == "gpu_fault":
        return f"the GPUs of {host} cannot be used: {worker.reading.gpu_fault}"
    if code == "cpus":
        free_cpus = max(round(capacity.free_cpus, 2), 0)
        amount = str(free_cpus).removesuffix(".0") if free_cpus else "none"
        return f"needs {plural(shape.cpus, 'CPU')}; {amount} free"
    if code == "ram":
        free_ram = format_size(max(available_ram_gb(capacity), 0))
        return f"needs {format_size(shape.ram_gb)} of RAM; {free_ram} is free"
    return _describe_card_shortage(shape, capacity)


def _describe_card_shortage(shape: Shape, capacity: HostCapacity) -> str:
    vram = format_size(shape.vram_gb)
    count = len(fitting_cards(shape, capacity))
    free_cards = f"{count} are free" if count > 1 else f"{count or 'none'} is free"
    model = f" ({shape.gpu_model})" if shape.gpu_model else ""
    if shape.exclusive:
        size = f" of {vram}" if shape.vram_gb else ""
        return f"needs {plural(shape.gpus, 'whole GPU')}{size}{model}; {free_cards}"
    if model or any(card.exclusive_process for card in capacity.inventory.cards):
        return f"needs {vram} on {plural(shape.gpus, 'GPU')}{model}; {free_cards}"
    if shape.gpus == 1:
        most_free = format_size(_most_free_vram_gb(capacity))
        return f"needs {vram} on one GPU; at most {most_free} is free"
    return f"needs {vram} on each of {shape.gpus} GPUs; {free_cards}"


def _unschedulable_state(worker: Worker) -> str:
    if worker.state != "online":
        return worker.state
    return "joining" if worker.drain_reason is None else "draining"


def _most_free_vram_gb(capacity: HostCapacity) -> float:
    """Return the most memory that is free on any card that could take a share."""
    free_gb = [
        capacity.free_vram_gb[position]
        for position, card in enumerate(capacity.inventory.cards)
        if card.schedulable and not capacity.exclusive_users[position]
    ]
    return max([0, *free_gb])


# Verdicts on a card


def card_verdicts(
    shape: Shape, capacity: HostCapacity, budgets: list[CardBudget], worker: Worker
) -> list[CardVerdict]:
    """Say for each card of a host whether a job fits it, and who holds its memory."""
    fitting = fitting_cards(shape, capacity)
    sizes = max_vram_per_card(shape, capacity.inventory.spec)
    suitable = suitable_cards(shape, capacity.inventory.spec)
    verdicts = []
    for position, (budget, size_gb) in enumerate(zip(budgets, sizes, strict=False)):
        card = budget.reading
        fits = position in fitting and not worker.reading.gpu_fault
        state = _describe_card(shape, budget, size_gb, worker, fits=fits)
        if position not in suitable:
            state = f"not {shape.gpu_model}" if shape.gpu_model else "a MIG slice"
        text = "; ".join([state, *_describe_card_users(budget)])
        verdicts.append(CardVerdict(index=card.index, model=card.model, fits=fits, text=text))
    return verdicts


def _describe_card(
    shape: Shape, budget: CardBudget, size_gb: float, worker: Worker, *, fits: bool
) -> str:
    free = f"{format_size(budget.free_gb)} free"
    if budget.reading.lost is not None:
        return f"lost: {budget.reading.lost}"
    if budget.reading.fault:
        return f"faulty: {budget.reading.fault.reason}"
    if budget.reading.uuid in worker.drained_cards:
        return "draining"
    if fits or not shape.gpus or worker.reading.gpu_fault:
        return free
    if size_gb < shape.vram_gb:
        return f"too small: {format_size(budget.total_gb)}"
    if budget.reading.exclusive_process and not budget.whole:
        return "in use, and in exclusive-process mode"
    if shape.exclusive and not budget.whole:
        return "in use"
    wanted_gb = shape.vram_gb + (shape.ram_gb if budget.reading.unified else 0)
    return f"{free}, {format_size(max(wanted_gb - budget.free_gb, 0))} short"


def _describe_card_users(budget: CardBudget) -> list[str]:
    texts = []
    for attempt in budget.attempts:
        claim = attempt.task.claim
        holds_all = claim.exclusive and budget.reading.uuid in claim.cards
        amount = "all of it" if holds_all else format_size(budget.charged_gb.get(attempt.key))
        texts.append(f"job {attempt.job.id} ({attempt.job.spec.owner}) holds {amount}")
    if len(budget.attempt_keys) > len(budget.attempts):
        texts.append("a job unknown to this broker holds part of it")
    outside = Counter({_describe_process(each): each.vram_gb or 0 for each in budget.outsiders})
    for process, vram_gb in outside.most_common(_MAX_OUTSIDE_PROCESSES_NAMED):
        amount = format_size(vram_gb) if vram_gb else "an unknown amount"
        texts.append(f"{process} holds {amount}")
    if budget.has_busy_outsider:
        texts.append("a process outside the queue is computing on it")
    if not outside and not budget.clean:
        texts.append(f"outside processes hold {format_size(budget.outside_gb)}")
    return texts


def _describe_process(process: CardProcess) -> str:
    return f"{process.name or 'process'} (pid {process.pid}, {process.user or 'unknown owner'})"
