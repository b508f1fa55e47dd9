import io
import os
import tarfile

import pytest

from gpudeck.errors import GpudeckError
from gpudeck.staging.unpack import unpack


def member(name, content=b"", **fields):
    info = tarfile.TarInfo(name)
    info.size = len(content)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, io.BytesIO(content)


def link(name, target, kind=tarfile.SYMTYPE):
    return member(name, type=kind, linkname=target)


def chunks(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for info, content in members:
            tar.addfile(info, content)
    data = buffer.getvalue()
    return [data[start : start + 700] for start in range(0, len(data), 700)]


def test_files_links_and_modes_come_back(tmp_path):
    tar = chunks(
        member("./out/model.pt", b"weights", mtime=1000),
        member("run.sh", mode=0o4755),
        link("best", "out/model.pt"),
        link("twin", "out/model.pt", tarfile.LNKTYPE),
    )
    assert unpack(tar, tmp_path).written == ["out/model.pt", "run.sh", "best", "twin"]
    assert (tmp_path / "best").read_bytes() == (tmp_path / "twin").read_bytes() == b"weights"
    assert (tmp_path / "out/model.pt").stat().st_mtime == 1000
    assert (tmp_path / "run.sh").stat().st_mode & 0o4100 == 0o100


def test_nothing_lands_outside_the_folder(tmp_path):
    folder, beside = tmp_path / "results", tmp_path / "beside"
    folder.mkdir()
    beside.mkdir()
    (beside / "mine").write_text("mine")
    (folder / "door").symlink_to(beside)
    strays = [
        member("../beside/a"),
        member(str(beside / "b")),
        member("door/c"),
        link("up", "../beside"),
        link("twin", "../beside/mine", tarfile.LNKTYPE),
        member("pipe", type=tarfile.FIFOTYPE),
    ]
    result = unpack(chunks(*strays), folder)
    assert (result.written, len(result.skipped)) == ([], len(strays))
    assert (os.listdir(beside), os.listdir(folder)) == (["mine"], ["door"])


def test_a_download_that_is_cut_short_leaves_the_old_file_whole(tmp_path):
    (tmp_path / "model.pt").write_text("old")
    with pytest.raises(GpudeckError, match="cut short"):
        unpack(chunks(member("model.pt", b"x" * 50_000))[:30], tmp_path)
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"model.pt": "old"}


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "out").write_text("a file")
    with pytest.raises(GpudeckError, match=r"Cannot write .*out"):
        unpack(chunks(member("out/a")), tmp_path)
