import hashlib

import pytest

from gpudeck import limits
from gpudeck.errors import GpudeckError
from gpudeck.staging.bundle import build_bundle
from gpudeck.staging.upload import upload

LARGE = 3 * limits.MIB


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    for name, content in {"a": b"same", "b": b"same", "empty": b"", "large": b"x" * LARGE}.items():
        (folder / name).write_bytes(content)
    return folder


def bundle_of(folder):
    return build_bundle(["."], snapshot=False, folder=folder)


def send(client, bundle):
    told = [(0, 0)]
    return upload(client, bundle, lambda *progress: told.append(progress)), told[-1]


def test_equal_files_go_once_and_a_second_upload_sends_only_what_changed(broker, folder):
    bundle = bundle_of(folder)
    assert send(broker.client, bundle) == (bundle.digest, (LARGE + 4, LARGE + 4))
    assert broker.client.missing_blobs([bundle.digest, *bundle.manifest.digests()]) == []
    assert send(broker.client, bundle_of(folder)) == (bundle.digest, (0, 0))
    (folder / "a").write_bytes(b"changed")
    assert send(broker.client, bundle_of(folder))[1] == (7, 7)


@pytest.mark.parametrize("name", ["a", "large"])
def test_a_file_that_changes_after_it_was_hashed_goes_as_it_is_now(broker, folder, name):
    bundle, content = bundle_of(folder), b"y" * (LARGE if name == "large" else 2)
    (folder / name).write_bytes(content)
    digest, _ = send(broker.client, bundle)
    now = bundle_of(folder)
    assert digest == now.digest
    assert hashlib.sha256(content).hexdigest() in now.manifest.digests()
    assert broker.client.missing_blobs([digest, *now.manifest.digests()]) == []


@pytest.mark.parametrize("name", ["empty", "large"])
def test_a_file_that_vanishes_is_named(broker, folder, name):
    bundle = bundle_of(folder)
    (folder / name).unlink()
    with pytest.raises(GpudeckError, match=f"Cannot read .*{name} to send it"):
        upload(broker.client, bundle)


def test_an_upload_can_be_stopped_and_leaves_no_manifest(broker, folder):
    def stop(sent, total):
        raise GpudeckError("Stopped.")

    bundle = bundle_of(folder)
    with pytest.raises(GpudeckError, match="topped"):
        upload(broker.client, bundle, stop)
    assert broker.client.missing_blobs([bundle.digest]) == [bundle.digest]
