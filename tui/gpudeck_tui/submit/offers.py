"""The ways out of a problem, each as the texts to put into the form."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpudeck.models.base import Offer, Problem
from gpudeck.submitting.options import value_in
from gpudeck_tui.submit.fields import BY_FIELD, Texts, text_of

KEYS = ("f2", "f3", "f4", "f5")

_UNTOUCHED = object()


@dataclass(frozen=True)
class WayOut:
    label: str
    texts: Texts

    @property
    def is_about_folder(self) -> bool:
        return "cwd" in self.texts


def ways_out(problems: Sequence[Problem], here: str) -> list[WayOut]:
    offers = {offer.label: offer for problem in problems for offer in problem.offers}
    # Forcing mends nothing, so it comes last.
    ways = sorted(map(_way, offers.values()), key=lambda way: "force" in way.texts)
    if any(way.is_about_folder for way in ways) and _in_git(here):
        snapshot = WayOut("Send a snapshot of this work tree", {"cwd": "", "snapshot": "yes"})
        ways.insert(sum("force" not in way.texts for way in ways), snapshot)
    if any(map(_is_about_old_code, problems)) and _in_git(here):
        ways.insert(0, WayOut("Send a new snapshot of this work tree", {"snapshot": "yes"}))
    return [way for way in ways if way.texts][: len(KEYS)]


def way_back(here: str) -> WayOut:
    """Undoes a remembered choice."""
    return WayOut(f"Run in {here} after all", {"cwd": here, "snapshot": ""})


def _way(offer: Offer) -> WayOut:
    values = {field: value_in(offer.changes, field, _UNTOUCHED) for field in BY_FIELD}
    texts = {f: text_of(BY_FIELD[f], v) for f, v in values.items() if v is not _UNTOUCHED}
    return WayOut(offer.label, texts)


def _is_about_old_code(problem: Problem) -> bool:
    """The preflight's only warning about the snapshot is that a rerun reuses it."""
    return problem.field == "snapshot" and problem.severity == "warning"


def _in_git(here: str) -> bool:
    folder = Path(here)
    return bool(here) and any((each / ".git").exists() for each in (folder, *folder.parents))
