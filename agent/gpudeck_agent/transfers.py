"""Brings files from other hosts before a job starts: its parents' outputs, or its own checkpoint.

The agent downloads a tar through the broker, and the job's owner unpacks it beside the job's
folder. Only a complete download is moved into place, so any step can be repeated.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.staging.unpack import Unpacked, unpack
from gpudeck.units import GIB, format_size
from gpudeck_agent.attempts import TrackedAttempt
from gpudeck_agent.broker_client import BrokerClient
from gpudeck_agent.executors.base import StartFailed, describe_error
from gpudeck_agent.job_folders import JobFolders, StagingRecord, discard_folder
from gpudeck_agent.owners import Owner
from gpudeck_agent.staging import STAMP_AGE_S, StopRequested
from gpudeck_agent.supervisor.system import remove_tree

_RETRY_S = 1
_CHUNK_BYTES = 2**20

_Placer = Callable[[str, Unpacked], None]
"""Moves a complete download from its temporary folder into the job's."""


class Receiver:
    """Downloads one attempt's files. Waits out an outage, and otherwise raises StartFailed."""

    def __init__(
        self, client: BrokerClient, attempt: TrackedAttempt, owner: Owner, folders: JobFolders
    ) -> None:
        self._client = client
        self._attempt = attempt
        self._owner = owner
        self._private = folders.private(attempt.assignment.job_key)
        self._checkpoints = folders.checkpoints(attempt.assignment.job_key)

    def receive_own_files(self) -> None:
        """Replace the job's two folders with the ones that the job left on another host."""
        assignment = self._attempt.assignment
        for name, folder in (("checkpoint", self._checkpoints), ("files", self._private)):
            what = f"its {name} from {assignment.moves_from}"
            self._receive(what, assignment.job_id, folder, partial(_replace_folder, folder))

    def receive_inputs(self) -> None:
        """Add each parent's outputs to the private folder."""
        for job_id in self._attempt.assignment.inputs:
            what = f"the outputs of job {job_id}"
            self._receive(what, job_id, self._private, partial(_add_inputs, self._private))

    def _receive(self, what: str, job_id: int, folder: str, place: _Placer) -> None:
        attempt = self._attempt
        while not attempt.stop_requested.is_set():
            attempt.wait_reason = f"Getting {what}"
            chunks = self._download(what, job_id, checkpoint=folder == self._checkpoints)
            try:
                self._owner.feed(chunks, partial(_unpack_beside, folder, place))
                return
            except StopRequested:
                return
            except Unreachable as outage:
                attempt.wait_reason = f"Waiting for {what}: {outage}"
                attempt.stop_requested.wait(_RETRY_S)
            except Refused as refusal:
                raise StartFailed(str(refusal)) from None
            except (GpudeckError, OSError) as error:
                cause = describe_error(error)
                raise StartFailed(f"The job cannot get {what}: {cause}.") from None

    def _download(self, what: str, job_id: int, *, checkpoint: bool) -> Iterator[bytes]:
        """Yield a tar's chunks, and show the download's progress as the job's wait reason."""
        attempt = self._attempt
        with self._client.download_input(attempt.key, job_id, checkpoint) as (size, chunks):
            received = 0
            for chunk in chunks:
                if attempt.stop_requested.is_set():
                    raise StopRequested
                received += len(chunk)
                percent = min(100, 100 * received // max(1, size))
                attempt.wait_reason = f"Getting {what}: {percent}% of {format_size(size / GIB)}"
                yield chunk


def _unpack_beside(folder: str, place: _Placer, archive: BinaryIO) -> None:
    temporary = f"{folder}.{os.urandom(4).hex()}.part"
    try:
        os.makedirs(temporary, 0o700)
        unpacked = unpack(iter(partial(archive.read, _CHUNK_BYTES), b""), Path(temporary))
        if unpacked.unreadable:
            raise GpudeckError(unpacked.unreadable[0])
        place(temporary, unpacked)
    finally:
        remove_tree(temporary)


def _replace_folder(folder: str, download: str, unpacked: Unpacked) -> None:
    """Put a download in a folder's place. Anything there is from an earlier attempt."""
    if unpacked.skipped:
        raise GpudeckError(f"{unpacked.skipped[0]!r} is a link that leads out of its folder")
    discard_folder(folder)
    if unpacked.written:
        os.rename(download, folder)


def _add_inputs(work: str, download: str, unpacked: Unpacked) -> None:
    """Move downloaded files into a private folder as staged files, which the job did not write.

    An input replaces a staged file of its name, but never what an earlier attempt wrote.
    """
    os.makedirs(work, 0o700, exist_ok=True)
    staged = StagingRecord.read(work)
    staged.stamp_s = staged.stamp_s or int(time.time()) - STAMP_AGE_S
    staged.paths = staged.paths | set(unpacked.written)
    staged.write(work)
    root = os.path.realpath(work)
    for name in unpacked.written:
        target = f"{root}/{name}"
        if os.path.realpath(os.path.dirname(target)) != os.path.dirname(target):
            raise GpudeckError(f"{name!r} would lie behind a link in the job's folder")
        with suppress(FileNotFoundError):
            if not staged.is_unchanged(name, os.lstat(target)):
                continue
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.utime(f"{download}/{name}", (staged.stamp_s, staged.stamp_s), follow_symlinks=False)
        os.replace(f"{download}/{name}", target)
