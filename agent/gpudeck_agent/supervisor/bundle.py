"""Packs the supervisor for machines that share a folder with the agent, but not its code."""

import os
import zipfile
from pathlib import Path

_MAIN = "from gpudeck_agent.supervisor.main import main\nmain()\n"


def write_bundle(path: Path) -> None:
    """`python -I -S PATH FOLDER` then runs the plan in that attempt folder."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with zipfile.ZipFile(draft, "w") as bundle:
        bundle.writestr("__main__.py", _MAIN)
        bundle.writestr("gpudeck_agent/__init__.py", "")
        for source in Path(__file__).parent.glob("*.py"):
            bundle.writestr(f"gpudeck_agent/supervisor/{source.name}", source.read_bytes())
    draft.replace(path)
