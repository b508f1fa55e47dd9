"""Kills, freezes and cut links. Several are in force at once, each on a different part."""

import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rig.fleet import Fleet
from rig.processes import Process
from rig.wire import Wire

Heal = Callable[[], object]

_MOST_AT_ONCE = 2


@dataclass
class _Fault:
    part: object
    heal: Heal
    until: float


class Saboteur:
    def __init__(self, fleet: Fleet, links: list[list[Wire]], dice: random.Random) -> None:
        self.done: Counter[str] = Counter()
        self._fleet, self._links, self._dice = fleet, links, dice
        self._in_force: list[_Fault] = []

    def strike(self) -> None:
        """Waits until there is room for one more fault."""
        time.sleep(self._dice.uniform(0.1, 0.8))
        self._heal(leave=_MOST_AT_ONCE - 1)
        name, part, begin = self._choose()
        # Some last long enough for a worker to go stale, or for a standby to take over.
        lasts_s = self._dice.choice([0, 0.2, 0.5, 1, 2, 4.5])
        self._in_force.append(_Fault(part, begin(), time.monotonic() + lasts_s))
        self.done[name] += 1

    def heal_all(self) -> None:
        self._heal(leave=0)

    def _choose(self) -> tuple[str, object, Callable[[], Heal]]:
        dice, fleet = self._dice, self._fleet
        leader = next((b for b in fleet.brokers if b.is_ready()), fleet.broker)
        role = "leader" if len(fleet.brokers) > 1 else "broker"
        busy = [fault.part for fault in self._in_force]
        agent = dice.choice([agent for agent in fleet.agents if agent not in busy])
        link = dice.choice([link for link in self._links if link not in busy])
        choices: list[tuple[str, object, Callable[[], Heal]]] = [
            (f"{role} killed", leader, partial(_kill, leader)),
            (f"{role} frozen", leader, partial(_freeze, leader)),
            ("agent killed", agent, partial(_kill, agent)),
            ("agent frozen", agent, partial(_freeze, agent)),
            ("link cut", link, partial(_cut, link, reset=dice.random() < 0.8)),
        ]
        return dice.choice([choice for choice in choices if choice[1] not in busy])

    def _heal(self, leave: int) -> None:
        self._in_force.sort(key=lambda fault: fault.until)
        while self._in_force and (
            len(self._in_force) > leave or self._in_force[0].until < time.monotonic()
        ):
            fault = self._in_force.pop(0)
            time.sleep(max(0, fault.until - time.monotonic()))
            fault.heal()


def _kill(part: Process) -> Heal:
    part.kill()
    return part.start


def _freeze(part: Process) -> Heal:
    part.freeze()
    return part.thaw


def _cut(link: list[Wire], *, reset: bool) -> Heal:
    def mend() -> None:
        for wire in link:
            wire.mend(reset)

    for wire in link:
        wire.cut()
    return mend
