import subprocess
import sys

from gpudeck_cli.fleet.remote.releases import Release, prune


def test_an_old_build_stays_for_as_long_as_a_process_runs_from_it(tmp_path):
    for name in ("current", "in-use", "unused"):
        (tmp_path / name).mkdir()
    keep = [Release(tmp_path / "current")]
    command = [sys.executable, "-c", "print(flush=True); input()", tmp_path / "in-use/lib"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as supervisor:
        supervisor.stdout.readline()
        prune(tmp_path, keep)
        assert sorted(path.name for path in tmp_path.iterdir()) == ["current", "in-use"]
        supervisor.communicate(b"\n")
    prune(tmp_path, keep)
    assert [path.name for path in tmp_path.iterdir()] == ["current"]
