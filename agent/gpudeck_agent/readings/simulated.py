"""Pretend cards for demos and tests. They show only the use that is declared to them."""

import math
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from gpudeck.errors import BadValue, GpudeckError
from gpudeck.models.worker import CardProcess, CardReading
from gpudeck.units import format_size, parse_duration, parse_size
from gpudeck_agent.readings.source import CardsReading
from gpudeck_agent.readings.visibility import named_devices

SIMULATED = "GPU-simulated-"
_NO_SUCH_PID = 2**22  # Above every real one, so that it is never taken for a job's.
_IDLE_C, _BUSY_C, _WARMING_S = 32, 78, 20
_IDLE_W, _LIMIT_W = 22, 350
_USUAL_UTILIZATION = 90


@dataclass(frozen=True)
class _Load:
    index: int
    process: CardProcess
    utilization: float


class SimulatedCards:
    def __init__(
        self,
        sizes_gb: Sequence[float],
        environ: Mapping[str, str],
        name: str,
        job_pids: Callable[[], Iterable[int]],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._sizes_gb, self._name, self._job_pids, self._clock = sizes_gb, name, job_pids, clock
        entries = filter(None, environ.get("GPUDECK_SIMULATE_OUTSIDE", "").split(","))
        self._outside = [_outside(entry, n, len(sizes_gb)) for n, entry in enumerate(entries)]
        self._temperatures = [float(_IDLE_C)] * len(sizes_gb)
        self._read_at = clock()

    def read(self) -> CardsReading:
        now = self._clock()
        loads = list(self._outside)
        for pid in self._job_pids():
            with suppress(psutil.Error, OSError, ValueError):
                loads += _declared(psutil.Process(pid), now)
        cards = [
            self._card(index, [load for load in loads if load.index == index], now)
            for index in range(len(self._sizes_gb))
        ]
        self._read_at = now
        return CardsReading(cards)

    def close(self) -> None:
        """There is nothing to let go of."""

    def _card(self, index: int, loads: list[_Load], now: float) -> CardReading:
        size = self._sizes_gb[index]
        busy = min(1, sum(load.utilization * _ripple(load, now) for load in loads) / 100)
        warmed = 1 - math.exp(-max(0, now - self._read_at) / _WARMING_S)
        settled = _IDLE_C + (_BUSY_C - _IDLE_C) * busy
        self._temperatures[index] += (settled - self._temperatures[index]) * warmed
        return CardReading(
            uuid=f"{SIMULATED}{uuid.uuid5(uuid.NAMESPACE_DNS, f'{index}.{self._name}')}",
            index=index,
            model=f"Simulated {format_size(size)}",
            total_gb=size,
            used_gb=min(size, sum(load.process.vram_gb or 0 for load in loads)),
            utilization=round(100 * busy),
            temperature_c=round(self._temperatures[index]),
            power_w=round(_IDLE_W + (_LIMIT_W - _IDLE_W) * busy),
            power_limit_w=_LIMIT_W,
            processes=[load.process.model_copy() for load in loads],
        )


def _ripple(load: _Load, now: float) -> float:
    phase = load.process.pid + load.index
    return 1 + 0.05 * math.sin(now / 3.1 + phase) + 0.03 * math.sin(now / 1.3 + 2 * phase)


def _declared(process: psutil.Process, now: float) -> Iterator[_Load]:
    environ = process.environ()
    if "GPUDECK_SIMULATE_VRAM_GB" not in environ:
        return
    delay_s = parse_duration(environ.get("GPUDECK_SIMULATE_DELAY_S", "0"))
    if delay_s and now - process.create_time() < delay_s:
        return
    size = parse_size(environ["GPUDECK_SIMULATE_VRAM_GB"])
    percent = _percent(environ.get("GPUDECK_SIMULATE_UTILIZATION"))
    holder = CardProcess(
        pid=process.pid, vram_gb=size, user=process.username(), name=process.name()
    )
    for index in set(named_devices(environ.get("CUDA_VISIBLE_DEVICES", ""))):
        yield _Load(int(index), holder, percent)


def _percent(text: str | None) -> float:
    percent = float(text.removesuffix("%")) if text else _USUAL_UTILIZATION
    if not 0 <= percent <= 100:
        raise BadValue(f"{text!r} is not a percentage")
    return percent


def _outside(entry: str, number: int, cards: int) -> _Load:
    index, size, user, name, percent = [*entry.strip().split(":", 4), "", "", "", ""][:5]
    with suppress(ValueError):
        holder = CardProcess(
            pid=_NO_SUCH_PID + number,
            vram_gb=parse_size(size),
            user=user or None,
            name=name or None,
        )
        if 0 <= int(index) < cards:
            return _Load(int(index), holder, _percent(percent))
    raise GpudeckError(
        f"GPUDECK_SIMULATE_OUTSIDE has {entry!r}; write CARD:SIZE[:USER[:PROGRAM[:PERCENT]]] "
        "for one of the simulated cards, like 0:15G:guest:python."
    )
