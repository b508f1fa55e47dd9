import subprocess

import pytest

from tests.support.local import Local
from tests.support.wheel import installed, wheel

__all__ = ["installed", "wheel"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_wheel_runs_a_job_outside_the_checkout(installed, tmp_path):
    env = {k: v for k, v in Local(tmp_path / "home").env.items() if k != "PYTHONPATH"}
    (tmp_path / "agent.py").write_text("raise SystemExit('a file of the user')")

    def run(program, *words):
        return subprocess.check_output([installed / program, *words], cwd=tmp_path, env=env)

    try:
        assert run("gpudeck", "submit", "--wait", "--", "echo", "hi") == b"hi\n"
    finally:
        run("gpudeck", "down")
    where = run("python", "-c", "import gpudeck_tui.app as app; print(app.__file__)")
    assert where.startswith(bytes(installed.parent))
