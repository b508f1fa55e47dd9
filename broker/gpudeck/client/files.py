"""What both clients do with files on this machine: send a folder, and read one fetched file."""

import io
import os
import posixpath
import tarfile
from pathlib import Path
from typing import Any

from gpudeck.errors import GpudeckError
from gpudeck.staging.bundle import build_bundle, is_in_work_tree
from gpudeck.staging.unpack import why_unreadable
from gpudeck.staging.upload import BlobSender, upload


def send_folder(client: BlobSender, folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Upload a folder or its enclosing git work tree, and return the fields for a request."""
    path = Path(os.path.abspath(os.path.expanduser(folder)))
    if not path.is_dir():
        raise GpudeckError(f"There is no folder {path} to send.")
    in_git = is_in_work_tree(path)
    bundle = build_bundle([] if in_git else ["."], snapshot=in_git, folder=path)
    return bundle.origin_fields() | {"snapshot": upload(client, bundle)}


def only_file(archive: bytes, path: str) -> bytes:
    """Return the content of the tar that a fetch of `path` gave, if that is one plain file."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        member = tar.next()
        if member and member.name == posixpath.normpath(path):
            if message := why_unreadable(member):
                raise GpudeckError(message)
            if member.issym():
                raise GpudeckError(f"{path!r} is a link to {member.linkname!r}; read that file.")
            content = tar.extractfile(member)
            if content:
                return content.read()
    raise GpudeckError(f"{path!r} is not a regular file; fetch() gives a folder as a tar.")
