"""A spec as a row, and back."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from gpudeck.models.request import JobRequest, SweepAxis
from gpudeck_broker.core.model import Spec
from gpudeck_broker.store.text import Row, from_json, to_json

_CACHE_BYTES = 16 * 2**20
_PARSED_SPEC_BYTES = 3000


def spec_row(spec: Spec, unused_before: float) -> Row:
    request = spec.request
    details = {
        "nonce": spec.nonce,
        "owner": spec.owner,
        "given": sorted(spec.given),
        "priority": spec.priority,
        "lacking": sorted(spec.lacking) or None,
        "expected_run_s": spec.expected_run_s,
        "adopt_pid": spec.adopt_pid,
        "python_environment": spec.python_environment,
        # Stored when false, so that a row from before this key existed loads as true.
        "plain_placeholders": None if spec.plain_placeholders else False,
        "timings": spec.timings or None,
    }
    env = to_json(request.env) if request.env else None
    return (
        spec.id,
        unused_before,
        spec.manifest,
        spec.env_erased,
        to_json({name: value for name, value in details.items() if value is not None}),
        to_json(request.model_dump(exclude_defaults=True, exclude={"env"}, warnings=False)),
        without_values(env) if env and spec.env_erased else env,
    )


def without_values(env: str) -> str:
    return to_json(dict.fromkeys(from_json(env), ""))


def read_specs(rows: Iterable[Sequence[Any]]) -> Iterator[Spec]:
    """Equal environments, limits and sets of names come back as one object, to save memory."""
    blank = JobRequest(cmd=["true"])
    envs: dict[str | None, dict[str, str]] = {None: {}}
    sets: dict[tuple[str, ...], frozenset[str]] = {}
    rlimits: dict[tuple[tuple[str, int], ...], dict[str, int]] = {}
    for spec_id, _, manifest, env_erased, details_text, request_text, env in rows:
        if env not in envs:
            envs[env] = from_json(env)
        details = from_json(details_text)
        for field in ("given", "lacking"):
            names = tuple(details.get(field, ()))
            details[field] = sets.setdefault(names, frozenset(names))
        details.setdefault("plain_placeholders", True)
        fields = from_json(request_text)
        if limits := fields.get("rlimits"):
            fields["rlimits"] = rlimits.setdefault(tuple(limits.items()), limits)
        request = _request(blank, fields, envs[env])
        yield Spec(spec_id, request=request, manifest=manifest, env_erased=env_erased, **details)


def _request(blank: JobRequest, fields: dict[str, Any], env: dict[str, str]) -> JobRequest:
    # Not validated again: a job that was accepted must load under a later version's limits.
    if env:
        fields["env"] = env
    if "requires" in fields:
        fields["requires"] = blank.requires.model_copy(update=fields["requires"])
    if "sweep" in fields:
        fields["sweep"] = [SweepAxis.model_construct(**axis) for axis in fields["sweep"]]
    if "not_before" in fields:
        fields["not_before"] = datetime.fromisoformat(fields["not_before"])
    return blank.model_copy(update=fields)


class SpecCache:
    """The specs that were read last, up to a size in bytes. Safe for several threads."""

    def __init__(self) -> None:
        self.generation = 0
        self._lock = threading.Lock()
        self._entries: OrderedDict[int, tuple[Spec, int]] = OrderedDict()
        self._bytes = 0

    def find(self, ids: Iterable[int]) -> dict[int, Spec]:
        with self._lock:
            found = {id_: self._entries[id_][0] for id_ in ids if id_ in self._entries}
            for id_ in found:
                self._entries.move_to_end(id_)
        return found

    def parse(self, rows: Sequence[Sequence[Any]], generation: int) -> dict[int, Spec]:
        """Keeps them unless something was dropped since `generation`: they may be older."""
        specs = list(read_specs(rows))
        with self._lock:
            if generation == self.generation:
                for spec, (*_, request, env) in zip(specs, rows, strict=True):
                    self._keep(spec, _PARSED_SPEC_BYTES + len(request) + len(env or ""))
        return {spec.id: spec for spec in specs}

    def drop(self, ids: Iterable[int] | None = None) -> None:
        """With no ids, drops all."""
        with self._lock:
            self.generation += 1
            for id_ in list(self._entries) if ids is None else ids:
                self._remove(id_)

    def _keep(self, spec: Spec, size: int) -> None:
        self._remove(spec.id)
        self._entries[spec.id] = spec, size
        self._bytes += size
        while self._bytes > _CACHE_BYTES and len(self._entries) > 1:
            self._remove(next(iter(self._entries)))

    def _remove(self, spec_id: int) -> None:
        if entry := self._entries.pop(spec_id, None):
            self._bytes -= entry[1]
