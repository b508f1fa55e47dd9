import hashlib
import json
import os

import pytest

from gpudeck.errors import Refused
from gpudeck_broker.store import BlobStore


@pytest.fixture
def blobs(tmp_path):
    return BlobStore(tmp_path, max_bytes=1000)


def digest_of(data):
    return hashlib.sha256(data).hexdigest()


def manifest(blobs, content, **changes):
    file = {"path": "a.py", "digest": digest_of(content), "size": len(content)} | changes
    return blobs.put(json.dumps({"files": [file]}).encode())


def test_two_uploads_of_one_blob_may_overlap(blobs):
    digest = digest_of(b"ab")
    uploads = [blobs.start_upload(digest), blobs.start_upload(digest)]
    for chunk in (b"a", b"b"):
        for upload in uploads:
            upload.write(chunk)
    assert blobs.missing([digest, digest]) == [digest]
    for upload in uploads:
        upload.finish()
        upload.abort()
    assert (blobs.missing([digest]), blobs.path(digest).read_bytes()) == ([], b"ab")


@pytest.mark.parametrize(("sent", "fault"), [(b"b", "does not match"), (bytes(1001), "at most")])
def test_a_bad_upload_leaves_nothing(blobs, tmp_path, sent, fault):
    upload = blobs.start_upload(digest_of(b"a"))
    with pytest.raises(Refused, match=fault):
        upload.write(sent)
        upload.finish()
    assert list(tmp_path.glob("*/*")) == []


def test_a_digest_cannot_name_another_file(blobs):
    with pytest.raises(Refused, match="not a SHA-256"):
        blobs.path("../" * 20 + "etc/")


def test_a_manifest_is_checked_against_the_stored_blobs(blobs):
    blobs.put(b"code")
    assert blobs.manifest(manifest(blobs, b"code")).files[0].path == "a.py"
    for digest, fault in [
        (digest_of(b"unsent"), "does not have the snapshot"),
        (blobs.put(b"\xff"), "not a valid manifest"),
        (manifest(blobs, b"code", path="../a.py"), "not a path inside"),
        (manifest(blobs, b"unsent"), "'a.py' is not uploaded"),
        (manifest(blobs, b"code", size=1), "which has 4"),
    ]:
        with pytest.raises(Refused, match=fault):
            blobs.manifest(digest)


def test_garbage_collection_spares_what_is_in_use_or_was_just_asked_for(blobs, tmp_path):
    used, unused, asked = map(blobs.put, (b"used", b"unused", b"asked"))
    listing = manifest(blobs, b"used")
    broken = blobs.start_upload(digest_of(b"broken"))
    for path in tmp_path.glob("*/*"):
        os.utime(path, (1, 1))
    blobs.missing([asked])
    assert blobs.collect_garbage([listing, digest_of(b"lost")], older_than=2) == 2
    assert blobs.missing([used, unused, asked, listing]) == [unused]
    broken.abort()
