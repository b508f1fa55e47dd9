"""From typed options to the fields of a request, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from gpudeck.errors import BadValue
from gpudeck.submitting.table import OPTIONS, Option

if TYPE_CHECKING:
    from gpudeck.wire.request import JobOptions, JobRequest

__all__ = ["OPTIONS", "Option", "build_request", "described", "read_options", "value_in"]

Given = str | Sequence[str] | bool | None


def read_options(given: Mapping[str, Given]) -> dict[str, Any]:
    """Only what was given, so that defaults apply. Empty text is None, which resets a field."""
    from gpudeck.wire.preflight import Problem
    from gpudeck.wire.problems import refusal

    fields: dict[str, Any] = {}
    problems = []
    for option in OPTIONS:
        typed = given.get(option.field)
        if typed is None or typed in ((), []):
            continue
        try:
            _put(fields, option.field, _read(option, typed))
        except BadValue as error:
            problems.append(Problem(field=option.field, message=f"{option.label}: {error}."))
    if problems:
        raise refusal(problems)
    signal, at, before_s = (fields.get("warn_signal") or "").partition("@")
    if at:
        fields |= {"warn_signal": signal, "warn_before_s": float(before_s)}
    return fields


def build_request(fields: Mapping[str, Any]) -> JobRequest:
    from gpudeck.wire.problems import validated
    from gpudeck.wire.request import JobRequest

    requires = {k: v for k, v in (fields.get("requires") or {}).items() if v is not None}
    return validated(JobRequest, {**fields, "requires": requires or None})


def value_in(fields: Mapping[str, Any], field: str, missing: Any = None) -> Any:
    outer, _, inner = field.rpartition(".")
    return ((fields.get(outer) or {}) if outer else fields).get(inner, missing)


def chosen_values(job: JobOptions) -> dict[Option, Any]:
    """The options that differ from those of a bare command."""
    fields = job.model_dump(mode="json")
    values = {option: value_in(fields, option.field) for option in OPTIONS}
    return {o: value for o, value in values.items() if value not in (None, default_of(o))}


def described(job: JobOptions) -> list[tuple[str, str]]:
    return [(o.label, " ".join(o.kind.write(value))) for o, value in chosen_values(job).items()]


def default_of(option: Option) -> Any:
    return value_in(_defaults(), option.field)


@cache
def _defaults() -> dict[str, Any]:
    return build_request({"cmd": ["true"]}).model_dump(mode="json")


def _read(option: Option, typed: str | Sequence[str] | bool) -> Any:
    if isinstance(typed, bool):
        return typed
    words = [word for word in ([typed] if isinstance(typed, str) else typed) if word.strip()]
    return option.kind.read(words) if words else None


def _put(fields: dict[str, Any], field: str, value: Any) -> None:
    outer, _, inner = field.rpartition(".")
    (fields.setdefault(outer, {}) if outer else fields)[inner] = value
