"""What a service was installed with. It is private to the user, as it may hold a token."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from gpudeck.errors import GpudeckError
from gpudeck.home import Home, write_private
from gpudeck_cli.local.places import Role


@dataclass
class Record:
    env: dict[str, str] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)
    format: int = 1

    @classmethod
    def read(cls, home: Home, role: Role) -> Self:
        path = record_file(home, role)
        try:
            saved = json.loads(path.read_text())
            return cls(dict(saved["env"]), dict(saved["flags"]))
        except FileNotFoundError:
            return cls()
        except (ValueError, KeyError, TypeError):
            raise GpudeckError(
                f"{path} is damaged; delete it, and run `gpudeck service install` again."
            ) from None

    def write(self, home: Home, role: Role) -> None:
        write_private(record_file(home, role), json.dumps(asdict(self)))


def record_file(home: Home, role: Role) -> Path:
    return home.state_dir / "service" / f"{role}.json"
