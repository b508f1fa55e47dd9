"""Faults and warnings on standard error, with each way out as the flags to type."""

from collections.abc import Iterable, Mapping
from typing import Any

from gpudeck.submitting.equivalent import equivalent_command
from gpudeck.wire.preflight import Problem
from gpudeck_cli.terminal import say, warn


def say_problems(problems: Iterable[Problem]) -> None:
    for problem in problems:
        if problem.severity == "error":
            say(problem.message)
        else:
            warn(problem.message)
        flags = [(flags_for(offer.changes), offer.label) for offer in problem.offers]
        size = max((len(typed) for typed, _ in flags), default=0)
        for typed, label in flags:
            say(f"  {typed:{size}}  {label}", "cyan")


def flags_for(changes: Mapping[str, Any]) -> str:
    extra = []
    if changes.get("snapshot"):
        extra.append("--snapshot")
    elif "cwd" in changes:
        extra += ["--cwd", changes["cwd"]] if changes["cwd"] else ["--no-cwd"]
    if "env" in changes and not changes["env"]:
        extra.append("--no-env")
    return equivalent_command(changes, (), extra).removeprefix("gpudeck").strip()
