"""A request's inline files and its snapshot, as one manifest in the blob store."""

import hashlib

from gpudeck.errors import Refused
from gpudeck.wire.problems import validated
from gpudeck.wire.request import JobRequest
from gpudeck.wire.staging import Manifest, StagedFile
from gpudeck_broker.store import Blobs


def store_files(blobs: Blobs, request: JobRequest, *, dry: bool) -> tuple[str, dict[str, str]]:
    """The manifest's digest, and by path the digests that replace the inline text."""
    put = _digest if dry else blobs.put
    base = blobs.manifest(request.snapshot) if request.snapshot else Manifest(files=[])
    if request.snapshot and not request.files:
        return request.snapshot, {}
    contents = {path: text.encode() for path, text in request.files.items()}
    digests = {path: put(data) for path, data in contents.items()}
    inline = [
        StagedFile(path=path, digest=digests[path], size=len(data), executable=data[:2] == b"#!")
        for path, data in contents.items()
    ]
    files = [file for file in base.files if file.path not in contents] + inline
    manifest = validated(Manifest, {"files": files, "workdir": base.workdir})
    return put(manifest.model_dump_json().encode()), digests


def inline_text(blobs: Blobs, digests: dict[str, str]) -> dict[str, str]:
    """Undoes `store_files`, for an edit or a rerun."""
    try:
        return {path: blobs.path(digest).read_bytes().decode() for path, digest in digests.items()}
    except FileNotFoundError:
        raise Refused("Its files are no longer kept on the broker; submit them again.") from None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
