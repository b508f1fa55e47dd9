"""The files that travel with a job. A manifest is itself a blob, named by its SHA-256."""

import posixpath
from typing import Literal, Self

from pydantic import Field, model_validator

from gpudeck import limits
from gpudeck.models.base import Message
from gpudeck.models.fields import Digest, PathText, RelativePath

HIDDEN_DIGEST = "0" * 64
"""Stands in for the snapshot of another person's job."""


class StagedFile(Message):
    """A file with its `digest`, or a symbolic link with its `link`."""

    path: RelativePath
    digest: Digest | None = None
    size: int = Field(0, ge=0, le=limits.BLOB_BYTES)
    executable: bool = False
    link: PathText | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.digest is None) == (self.link is None):
            raise ValueError(f"{self.path!r} must be a file or a link")
        if self.link is not None and _leaves(self.path, self.link):
            raise ValueError(f"the link {self.path!r} points outside the job's folder")
        return self


def _leaves(path: str, link: str) -> bool:
    """Tell whether a link could point outside the job's folder."""
    # ".." may only lead the link: after a part that is itself a link, it could climb anywhere.
    parts = [part for part in link.split("/") if part not in ("", ".")]
    ups = parts.count("..")
    return link.startswith("/") or parts[:ups] != [".."] * ups or ups > path.count("/")


class Manifest(Message):
    """The list of the files that are staged in a job's private folder."""

    format: Literal[1] = 1
    files: list[StagedFile] = Field(max_length=limits.SNAPSHOT_FILES)
    workdir: RelativePath | None = Field(None, description="The subfolder in which the job starts.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        paths = {file.path for file in self.files}
        if len(paths) < len(self.files):
            raise ValueError("two files have the same path")
        for folder in {posixpath.dirname(path) for path in paths} | {self.workdir or ""}:
            while folder:
                if folder in paths:
                    raise ValueError(f"{folder!r} is both a file and a folder")
                folder = posixpath.dirname(folder)
        if sum(file.size for file in self.files) > limits.SNAPSHOT_BYTES:
            raise ValueError(f"the files come to more than {limits.SNAPSHOT_BYTES >> 30} GiB")
        return self

    def digests(self) -> set[str]:
        return {file.digest for file in self.files if file.digest}


class Digests(Message):
    """The SHA-256 digests of staged files."""

    digests: list[Digest] = Field(max_length=limits.SNAPSHOT_FILES + 1)
