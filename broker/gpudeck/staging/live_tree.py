"""Finds what would make a snapshot job read the live work tree, or miss one of the tree's files.

The agent maps the paths in a job's variables to the copy. Everything else can only be warned of.
"""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpudeck.staging.bundle import Bundle, Snapshot
from gpudeck.submitting.shell import command_words

_MOST_NAMED = 5
_MOST_WORDS = 1000
_PATH_IN_FINDER = re.compile(r"""['"](/[^'"\n]+)['"]""")


def live_tree_warnings(bundle: Bundle, cmd: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Return a sentence for each way in which the job would not run on its snapshot alone."""
    if not bundle.snapshot:
        return []
    tree = _Tree(bundle, bundle.snapshot, env)
    groups = (tree.editable_installs(cmd), tree.in_command(cmd), tree.in_variables())
    return [text for group in groups for text in list(dict.fromkeys(group))[:_MOST_NAMED]]


class _Tree:
    """A work tree on this machine, and the part of it that a bundle holds."""

    def __init__(self, bundle: Bundle, snapshot: Snapshot, env: Mapping[str, str]) -> None:
        self._root = Path(snapshot.root)
        self._real_root = self._root.resolve()
        self._workdir = bundle.manifest.workdir or ""
        self._env = env
        folders = {Path(path).parent for path in bundle.origins}
        self._sent = {*map(Path, bundle.origins), *folders}
        self._sent.update(parent for folder in folders for parent in folder.parents)

    def in_command(self, cmd: Sequence[str]) -> Iterator[str]:
        """Warn of each path in the command that leads into the work tree, or was not sent."""
        words = command_words(cmd)[:_MOST_WORDS]
        for path in (piece for word in words for piece in re.split("[=:]", word) if piece):
            if os.path.isabs(path):
                if self._live_place(path):
                    yield (
                        f"The command names {path}, which is in your work tree and not in the "
                        "job's snapshot; use a relative path to refer to the snapshot."
                    )
                continue
            place = Path(os.path.normpath(os.path.join(self._workdir, path)))
            # A bare word is more often a subcommand than the ignored folder of that name.
            exists = os.path.exists if "/" in path else os.path.isfile
            if place not in self._sent and exists(self._root / place):
                yield (
                    f"The command names {path}, which git ignores or does not track, so it is not "
                    "in the job's snapshot; send it with --file too, or give its full path."
                )

    def in_variables(self) -> Iterator[str]:
        """Warn of each path in a variable that the agent will not map to the snapshot."""
        for name, value in self._env.items():
            entries = value.split(":")
            # A folder that does not exist yet may be for output, but not if it is in a search path.
            must_exist = name.endswith("PATH")
            for path in filter(os.path.isabs, [*entries, *re.findall(r"[= ](/[^: ]+)", value)]):
                is_mapped = path in entries and self._is_mapped(path)
                if not is_mapped and self._live_place(path, must_exist=must_exist):
                    yield (
                        f"{name} contains {path}, which is in your work tree and not in the job's "
                        "snapshot."
                    )

    def editable_installs(self, cmd: Sequence[str]) -> Iterator[str]:
        """Warn of each editable install that imports from the work tree, despite PYTHONPATH."""
        entries = filter(None, self._env.get("PYTHONPATH", "").split(":"))
        start = self._root / self._workdir
        on_path = {os.path.realpath(start / entry) for entry in entries}
        for folder in _editable_folders(self._site_folders(cmd)):
            if self._live_place(folder) in self._sent and os.path.realpath(folder) not in on_path:
                copy = self._root / Path(folder).resolve().relative_to(self._real_root)
                yield (
                    f"An editable install imports from {folder}, in your work tree; set "
                    f"PYTHONPATH={copy} so that the job imports from its snapshot."
                )

    def _site_folders(self, cmd: Sequence[str]) -> list[Path]:
        """Return the site-packages folders of the Python that the job is likely to run."""
        names = (*cmd[:1], "python3")
        programs = (shutil.which(name, path=self._env.get("PATH")) for name in names)
        prefixes = [Path(program).parent.parent for program in programs if program]
        if "VIRTUAL_ENV" not in self._env:
            prefixes.append(Path(os.path.expanduser("~/.local")))
        return [site for prefix in prefixes for site in prefix.glob("lib/python*/site-packages")]

    def _live_place(self, path: str, *, must_exist: bool = True) -> Path | None:
        """Return where a path lies in the tree. An environment kept there is no code."""
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self._real_root) or (must_exist and not os.path.exists(real)):
            return None
        place = real.relative_to(self._real_root)
        folders = (self._real_root / folder for folder in (place, *place.parents))
        return None if any(map(_is_python_environment, folders)) else place

    def _is_mapped(self, path: str) -> bool:
        """Whether the agent will find the path below the snapshot's root, and in the copy."""
        typed = Path(path)
        return typed.is_relative_to(self._root) and typed.relative_to(self._root) in self._sent


def _is_python_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / marker) for marker in ("pyvenv.cfg", "conda-meta"))


def _editable_folders(site_folders: Sequence[Path]) -> Iterator[str]:
    """Yield the folders that editable installs add to the import path."""
    for site in site_folders:
        for file in site.glob("*.pth"):
            yield from (line for line in _read(file).splitlines() if line.startswith("/"))
        # For some layouts, setuptools writes an import hook that maps each package to its folder.
        for file in site.glob("__editable__*finder.py"):
            mappings = (line for line in _read(file).splitlines() if line.startswith("MAPPING"))
            yield from map(os.path.dirname, _PATH_IN_FINDER.findall("".join(mappings)))


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace")
    return ""
