import shutil
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from gpudeck_broker.store.backends import create_backend
from tests.support.records import adding, job

ON_A_SMALL_DISK = """
import contextlib, pathlib, sys
import pytest
from gpudeck_broker.store import BlobStore, Database, LogFiles, StoreUnavailable
from tests.support.records import adding, array, ids, job

disk = pathlib.Path(sys.argv[1])
db = Database(f"sqlite:///{disk}/gpudeck.db")
logs, blobs = LogFiles(disk / "logs"), BlobStore(disk / "blobs")
db.lead()
db.commit(adding(job(1)))
with contextlib.suppress(OSError):
    (disk / "filler").write_bytes(bytes(8 * 2**20))

writes = [
    lambda: db.commit(adding(*array(2, 100))),
    db.check_writable,
    lambda: logs.write("1.0.n", 0, b"output"),
    lambda: blobs.put(b"staged"),
]
for write in writes:
    with pytest.raises(StoreUnavailable, match="its disk is full"):
        write()
assert db.lead() and ids(db.load().jobs) == [1] and db.history.job(1)
assert not list(disk.glob("blobs/*/*"))

(disk / "filler").unlink()
for write in writes:
    write()
assert len(db.load().jobs) == 101 and logs.read("1.0.n", 0, 9) == b"output"
"""


def test_a_full_disk_is_reported_and_recovers_without_a_restart(tmp_path):
    script = 'mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"]).returncode:
        pytest.skip("this user cannot mount a small disk in a namespace")
    subprocess.run([*on_small_disk, sys.executable, "-c", ON_A_SMALL_DISK, tmp_path], check=True)


def test_the_files_are_private(sqlite_url, connect, tmp_path):
    connect(sqlite_url).commit(adding(job(1)))
    folder = tmp_path / "state"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


def test_erased_values_leave_the_disk(sqlite_url, connect, tmp_path):
    def on_disk():
        return b"hunter2" in subprocess.check_output(["cat", *(tmp_path / "state").iterdir()])

    db = connect(sqlite_url)
    db.commit(adding(job(1, ended=2.0, env={"KEY": "hunter2", "LONG": "hunter2" * 5000})))
    assert on_disk()
    db.erase_env(10)
    assert not on_disk()

    db.commit(adding(job(2, ended=2.0, env={"KEY": "hunter2"})))
    with closing(create_backend(sqlite_url)) as backup, backup.snapshot() as reader:
        reader.exec_driver_sql("SELECT count(*) FROM jobs").all()
        assert db.erase_env(10) == [2]
    db.erase_env(10)
    assert not on_disk()

    db.commit(adding(job(3, ended=2.0, env={"KEY": "hunter2"})))
    db.prune_jobs(10)
    db.erase_env(10)
    assert not on_disk()
