"""Points a snapshot job's variables at its copy of the code, instead of the submitter's tree."""

import os
from collections.abc import Mapping
from pathlib import PurePosixPath

from gpudeck_agent.files.places import Staged


def map_to_copy(env: Mapping[str, str], root: str, work: str) -> dict[str, str]:
    """Return `env` with each path below `root` that was staged in `work` replaced by its copy.

    A value may be a list of paths with colons between. What the snapshot left out, such as an
    ignored `.venv` or a data folder, is only in the live tree, so its path stays.
    """
    files = Staged.read(work).paths
    folders = {"", *(os.path.dirname(path) for path in files)}
    folders |= {str(parent) for folder in folders for parent in PurePosixPath(folder).parents}

    def is_staged(path: PurePosixPath) -> bool:
        if not path.parts or str(path) in files or str(path) in folders:
            return True
        through_a_link = any(str(parent) in files for parent in path.parents)
        return through_a_link and os.path.exists(f"{work}/{path}")

    def mapped(text: str) -> str:
        if not text.startswith("/") or "\0" in text:
            return text
        # A shell's $PWD may lead to the tree through a link.
        for resolve in (os.path.normpath, os.path.realpath):
            path, top = PurePosixPath(resolve(text)), resolve(root)
            if path.is_relative_to(top) and is_staged(inner := path.relative_to(top)):
                return f"{work / inner}{'/' if text.endswith('/') else ''}"
        return text

    return {name: ":".join(map(mapped, value.split(":"))) for name, value in env.items()}
