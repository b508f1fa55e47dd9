import shlex
import shutil
import subprocess

import pytest

from gpudeck_agent.ctest import expected_seconds

COSTS = "unit_a 3 10\nunit_b 3 20.5\nslow one 1 60\nbroken 2 4\n---\nbroken\n"


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "build" / "Testing" / "Temporary"
    folder.mkdir(parents=True)
    (folder / "CTestCostData.txt").write_text(COSTS)
    return tmp_path


@pytest.mark.parametrize(
    ("line", "seconds"),
    [
        ("ctest --test-dir build", 94.5),
        ("/usr/bin/ctest --test-dir=build -R ^unit", 30.5),
        ("ctest --test-dir build --tests-regex unit --exclude-regex _b", 10),
        ("ctest --test-dir build -j8", 60),
        ("ctest --test-dir build -E 'slow|_b' -j 1", 14),
        ("ctest --test-dir build --rerun-failed", 4),
        ("bash -c 'cd build && ctest -R slow'", 60),
        ("ctest --test-dir build -R nothing", None),
        ("ctest --test-dir build -R '('", None),
        ("ctest --test-dir build -L gpu", None),
        ("ctest --test-dir build -N", None),
        ("ctest", None),
        ("pytest --test-dir build", None),
        ("", None),
    ],
)
def test_the_command_picks_from_the_cost_file(project, line, seconds):
    assert expected_seconds(shlex.split(line), str(project)) == seconds


def test_parallel_tests_share_the_time(project):
    costs = "".join(f"t{number} 1 10\n" for number in range(8))
    (project / "build/Testing/Temporary/CTestCostData.txt").write_text(costs)
    assert expected_seconds(["ctest", "--parallel", "4"], str(project / "build")) == 20


def test_a_job_with_no_folder_needs_a_full_path(project, monkeypatch):
    monkeypatch.chdir(project)
    assert expected_seconds(["ctest", "--test-dir", "build"], None) is None
    assert expected_seconds(["ctest", "--test-dir", str(project / "build")], None) == 94.5


@pytest.mark.skipif(not shutil.which("ctest"), reason="needs CMake")
def test_real_ctest_even_after_serial_runs_have_shrunk_its_costs(tmp_path):
    (tmp_path / "CTestTestfile.cmake").write_text("add_test(nap sleep 0.2)\n")
    for _ in range(3):
        subprocess.run(["ctest"], cwd=tmp_path, check=True, capture_output=True)
    assert expected_seconds(["ctest"], str(tmp_path)) >= 0.2
    (tmp_path / "Testing/Temporary/LastTest.log").unlink()
    assert expected_seconds(["ctest"], str(tmp_path)) > 0
