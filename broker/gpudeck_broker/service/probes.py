"""Questions for agents, and their answers for a short while."""

import asyncio
import os
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpudeck.wire.agent import Probe, ProbeResult
from gpudeck_broker.service.bells import Bells

PATIENCE_S = 1.5
# A user who is told that a file is missing makes it, and tries again at once.
_FOUND_KEPT_S, _MISSING_KEPT_S, _OTHER_KEPT_S = 60, 0.5, 10
_RESEND_AFTER_S = 0.5
_QUESTIONS_KEPT = 200
# Hundreds of answers at once would keep every other request waiting.
_HOSTS_PER_WAVE, _WAVE_S = 50, 0.02


@dataclass(eq=False, slots=True)
class _Asked:
    probe: Probe
    deadline: float
    expires: float
    sent_at: float = 0
    result: ProbeResult | None = None


class Probes:
    def __init__(self, bells: Bells) -> None:
        self._bells = bells
        self._known: OrderedDict[str, dict[str, _Asked]] = OrderedDict()
        self._open: dict[str, dict[str, _Asked]] = {}

    async def ask(
        self, questions: Iterable[tuple[Probe, Sequence[str]]], patience_s: float = PATIENCE_S
    ) -> dict[str, ProbeResult]:
        """Each question goes to its hosts. One that does not answer in time is left out."""
        asked: dict[str, _Asked] = {}
        for probe, hosts in questions:
            asked |= self._pose(probe, hosts, patience_s)
        unsent = (host for host, item in asked.items() if not item.sent_at)
        for count, host in enumerate(unsent):
            if count and count % _HOSTS_PER_WAVE == 0:
                await asyncio.sleep(_WAVE_S)
            self._bells.ring(("host", host))
        for item in [item for item in asked.values() if item.result is None]:
            if item.result is None and (left_s := item.deadline - time.monotonic()) > 0:
                await self._bells.wait(left_s, item)
        return {host: item.result for host, item in asked.items() if item.result}

    def take(self, host: str) -> list[Probe]:
        """Those to send now. One whose reply may have been lost is sent again."""
        if host not in self._open:
            return []
        now = time.monotonic()
        items = self._open[host] = {k: i for k, i in self._open[host].items() if i.expires > now}
        due = [i for i in items.values() if i.sent_at + _RESEND_AFTER_S < now < i.deadline]
        for item in due:
            item.sent_at = now
        if not items:
            del self._open[host]
        return [item.probe for item in due]

    def answer(self, host: str, results: Iterable[ProbeResult]) -> None:
        for result in results:
            if item := self._open.get(host, {}).pop(result.id, None):
                item.result, item.expires = result, time.monotonic() + _kept_s(item.probe, result)
                self._bells.ring(item)

    def _pose(self, probe: Probe, hosts: Sequence[str], patience_s: float) -> dict[str, _Asked]:
        known, now = self._answers_to(probe), time.monotonic()
        if unasked := [h for h in hosts if h not in known or known[h].expires <= now]:
            probe = probe.model_copy(update={"id": os.urandom(8).hex()})
            for host in unasked:
                item = known[host] = _Asked(probe, now + patience_s, now + _OTHER_KEPT_S)
                self._open.setdefault(host, {})[probe.id] = item
        return {host: known[host] for host in hosts}

    def _answers_to(self, probe: Probe) -> dict[str, _Asked]:
        key = probe.model_dump_json()
        known = self._known[key] = self._known.pop(key, {})
        if len(self._known) > _QUESTIONS_KEPT:
            self._known.popitem(last=False)
        return known


def _kept_s(probe: Probe, result: ProbeResult) -> float:
    if probe.pid or probe.job_key:
        return 0
    if result.folder_found is False or result.program_found is False or result.missing_folders:
        return _MISSING_KEPT_S
    return _OTHER_KEPT_S if probe.claim else _FOUND_KEPT_S
