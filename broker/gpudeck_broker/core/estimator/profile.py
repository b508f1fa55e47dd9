"""A job's traits in the form in which jobs are compared."""

import re
from dataclasses import dataclass
from functools import lru_cache
from math import log

from gpudeck.command_parsing import command_kind, inner_command
from gpudeck_broker.core.estimator.traits import Traits

SHORTEST_RUN_S = 0.001
"""Times are divided by one another, so none may come near zero."""

_MOST_ARGUMENTS = 100
_DIGITS = re.compile(r"\d+")
_SEED = re.compile(r"[\w.-]{0,40}seed=")
_WORK = re.compile(
    r"-{0,2}(?:\w{1,30}\.)?(?:(?:n|num|max|total)[-_]?)?(?:train[-_])?"
    r"(?:epochs|steps|iters|iterations)=([1-9]\d{0,11})"
)


@dataclass(frozen=True, slots=True)
class Profile:
    owner: str
    kind: str
    name: str | None
    name_stem: str
    place: int
    """The project and the folder, hashed, as are the arguments, so that memory stays bounded."""
    arguments: frozenset[int]
    work: int | None
    """The number of epochs or steps that the arguments ask for."""
    log_size: float
    limit_s: float | None
    array_id: int | None
    card_model: str | None
    identity: int
    """Equal for two submits of the same job."""


@lru_cache(maxsize=1024)
def profile_of(traits: Traits) -> Profile:
    kind = command_kind(traits.cmd)
    words = inner_command(traits.cmd)
    settings = [setting for setting in _settings(words) if not _SEED.match(setting)]
    work = next((int(match[1]) for match in map(_WORK.fullmatch, settings) if match), None)
    place = hash((traits.project, traits.cwd))
    size = traits.gpus or max(traits.cpus, 0.01)
    return Profile(
        owner=traits.owner,
        kind=kind,
        name=traits.name,
        name_stem=_DIGITS.sub("", traits.name or ""),
        place=place,
        arguments=frozenset(map(hash, settings[:_MOST_ARGUMENTS])),
        work=work,
        log_size=log(size),
        limit_s=max(traits.limit_s, SHORTEST_RUN_S) if traits.limit_s else None,
        array_id=traits.array_id,
        card_model=traits.card_model,
        identity=hash((traits.owner, kind, traits.name, place, size, traits.limit_s, *settings)),
    )


def _settings(words: tuple[str, ...]) -> list[str]:
    """`--lr 0.1` and `--lr=0.1` are one and the same setting."""
    settings: list[str] = []
    for word in words[1:]:
        awaits_value = settings and settings[-1].startswith("-") and "=" not in settings[-1]
        if awaits_value and not word.startswith("--"):
            settings[-1] += f"={word}"
        else:
            settings.append(word)
    return settings
