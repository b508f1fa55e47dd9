"""What is known of a job before it runs."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Traits:
    """For an array member, `cmd` is the template, with its placeholders."""

    owner: str
    cmd: tuple[str, ...]
    name: str | None = None
    project: str | None = None
    cwd: str | None = None
    gpus: int = 0
    cpus: float = 1
    limit_s: float | None = None
    array_id: int | None = None
    card_model: str | None = None
