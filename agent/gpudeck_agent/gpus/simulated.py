"""Simulated cards for demos and tests, which show only the use that variables declare."""

import math
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from gpudeck.errors import BadValue, GpudeckError
from gpudeck.models.worker import CardFault, CardProcess, CardReading
from gpudeck.units import format_size, parse_duration, parse_size
from gpudeck_agent.gpus.nvidia_faults import xid_fault
from gpudeck_agent.gpus.source import SIMULATED, CardsReading, named_devices

_NO_SUCH_PID = 2**22  # Above every real one, so that it is never taken for a job's.
_IDLE_C = 32
_BUSY_C = 78
_WARMING_S = 20
_IDLE_W = 22
_LIMIT_W = 350
_USUAL_UTILIZATION = 90


@dataclass(frozen=True)
class _SimulatedLoad:
    """One process's declared use of one card."""

    index: int
    process: CardProcess
    utilization: float
    power_percent: float | None = None
    """The power draw, from 0 (idle) to 100 (the limit). None makes it follow the utilization."""


class SimulatedCards:
    """A source of readings whose load comes from GPUDECK_SIMULATE_* variables."""

    def __init__(
        self,
        sizes_gb: Sequence[float],
        environ: Mapping[str, str],
        name: str,
        job_pids: Callable[[], Iterable[int]],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._sizes_gb = sizes_gb
        self._name = name
        self._job_pids = job_pids
        self._clock = clock
        entries = filter(None, environ.get("GPUDECK_SIMULATE_OUTSIDE", "").split(","))
        self._outside_load = [
            _outside_load(entry, n, len(sizes_gb)) for n, entry in enumerate(entries)
        ]
        self._model = environ.get("GPUDECK_SIMULATE_MODEL", "").strip()
        self._xid_faults = _xid_faults(environ.get("GPUDECK_SIMULATE_XIDS", ""), len(sizes_gb))
        self._temperatures = [float(_IDLE_C)] * len(sizes_gb)
        self._read_at = clock()

    def read(self) -> CardsReading:
        """Return the cards under the load that the jobs and the agent's environment declare."""
        now = self._clock()
        loads = list(self._outside_load)
        for pid in self._job_pids():
            with suppress(psutil.Error, OSError, ValueError):
                loads += _declared_loads(psutil.Process(pid), now)
        cards = [
            self._card(index, [load for load in loads if load.index == index], now)
            for index in range(len(self._sizes_gb))
        ]
        self._read_at = now
        return CardsReading(cards)

    def release(self) -> bool:
        return False

    def close(self) -> None:
        """Do nothing: simulated cards hold no resources."""

    def _card(self, index: int, loads: list[_SimulatedLoad], now: float) -> CardReading:
        size = self._sizes_gb[index]
        busy = min(1, sum(load.utilization * _ripple(load, now) for load in loads) / 100)
        declared = [load.power_percent for load in loads if load.power_percent is not None]
        power = max(declared) / 100 if declared else busy
        warmed = 1 - math.exp(-max(0, now - self._read_at) / _WARMING_S)
        settled = _IDLE_C + (_BUSY_C - _IDLE_C) * power
        self._temperatures[index] += (settled - self._temperatures[index]) * warmed
        return CardReading(
            uuid=f"{SIMULATED}{uuid.uuid5(uuid.NAMESPACE_DNS, f'{index}.{self._name}')}",
            index=index,
            model=f"Simulated {self._model or format_size(size)}",
            vendor="amd" if self._model.upper().startswith("AMD") else "nvidia",
            fault=self._xid_faults.get(index),
            total_gb=size,
            used_gb=min(size, sum(load.process.vram_gb or 0 for load in loads)),
            utilization=round(100 * busy),
            temperature_c=round(self._temperatures[index]),
            power_w=round(_IDLE_W + (_LIMIT_W - _IDLE_W) * power),
            power_limit_w=_LIMIT_W,
            processes=[
                load.process.model_copy(update={"utilization": load.utilization}) for load in loads
            ],
        )


def _ripple(load: _SimulatedLoad, now: float) -> float:
    """Return a factor near 1 that makes a steady load vary like a real one."""
    if load.power_percent is not None:
        return 1
    phase = load.process.pid + load.index
    return 1 + 0.05 * math.sin(now / 3.1 + phase) + 0.03 * math.sin(now / 1.3 + 2 * phase)


def _declared_loads(process: psutil.Process, now: float) -> Iterator[_SimulatedLoad]:
    """Yield the use that a process's variables declare, on each card that the process sees."""
    environ = process.environ()
    if "GPUDECK_SIMULATE_VRAM_GB" not in environ:
        return
    delay_s = parse_duration(environ.get("GPUDECK_SIMULATE_DELAY_S", "0"))
    if delay_s and now - process.create_time() < delay_s:
        return
    size = parse_size(environ["GPUDECK_SIMULATE_VRAM_GB"])
    percent = _parse_percent(environ.get("GPUDECK_SIMULATE_UTILIZATION"))
    holder = CardProcess(
        pid=process.pid, vram_gb=size, user=process.username(), name=process.name()
    )
    power = environ.get("GPUDECK_SIMULATE_POWER")
    visible = environ.get("ROCR_VISIBLE_DEVICES", environ.get("CUDA_VISIBLE_DEVICES", ""))
    for index in set(named_devices(visible)):
        yield _SimulatedLoad(int(index), holder, percent, _parse_percent(power) if power else None)


def _xid_faults(setting: str, cards: int) -> dict[int, CardFault | None]:
    """Parse GPUDECK_SIMULATE_XIDS, the Xid errors that cards have had by the agent's start."""
    faults = {}
    for entry in filter(None, setting.split(",")):
        index, _, xid = entry.strip().partition(":")
        if not (index.isdecimal() and xid.isdecimal() and int(index) < cards):
            raise GpudeckError(
                f"GPUDECK_SIMULATE_XIDS has {entry!r}; write CARD:XID for one of the simulated "
                "GPUs, like 0:79."
            )
        faults[int(index)] = xid_fault([int(xid)], int(index))
    return faults


def _parse_percent(text: str | None) -> float:
    percent = float(text.removesuffix("%")) if text else _USUAL_UTILIZATION
    if not 0 <= percent <= 100:
        raise BadValue(f"{text!r} is not a percentage")
    return percent


def _outside_load(entry: str, number: int, cards: int) -> _SimulatedLoad:
    """Parse one entry of GPUDECK_SIMULATE_OUTSIDE, a process from outside the queue."""
    index, size, user, name, percent = [*entry.strip().split(":", 4), "", "", "", ""][:5]
    with suppress(ValueError):
        holder = CardProcess(
            pid=_NO_SUCH_PID + number,
            vram_gb=parse_size(size),
            user=user or None,
            name=name or None,
        )
        if 0 <= int(index) < cards:
            return _SimulatedLoad(int(index), holder, _parse_percent(percent))
    raise GpudeckError(
        f"GPUDECK_SIMULATE_OUTSIDE has {entry!r}; write CARD:SIZE[:USER[:PROGRAM[:PERCENT]]] for "
        "one of the simulated GPUs, like 0:15G:guest:python."
    )
