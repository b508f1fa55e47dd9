"""A new option travels from a request to the supervisor with no code in between."""

import shutil
from pathlib import Path

import httpx

import gpudeck
import gpudeck_agent


def copy_with_insertion(package, target, module, anchor, line):
    """Copy a package into `target`, with `line` put before `anchor` in one of its modules."""
    copy = shutil.copytree(Path(package.__file__).parent, target / package.__name__)
    source = (copy / module).read_text()
    assert source.count(anchor) == 1
    (copy / module).write_text(source.replace(anchor, f"{line}\n{anchor}"))


def test_a_field_added_to_the_execution_spec_reaches_the_supervisor(fleet, tmp_path):
    code = tmp_path / "code"
    declaration = "    banner: str | None = None"
    copy_with_insertion(gpudeck, code, "models/request.py", "    idle_timeout_s: ", declaration)
    action = "    log.add(f'{plan.banner}\\n'.encode())"
    copy_with_insertion(
        gpudeck_agent, code, "supervisor/lifecycle.py", "    if plan.notice:", action
    )
    fleet.start_broker(env={"PYTHONPATH": str(code)})
    fleet.start_agent(env={"PYTHONPATH": str(code)})

    # The client in this process has the unchanged model, and would refuse the field.
    response = httpx.post(
        f"{fleet.url}/submit",
        json={"cmd": ["echo", "from the job"], "banner": "from the request"},
        headers={"Authorization": f"Bearer {fleet.token}"},
        trust_env=False,
    )
    assert response.is_success, response.text
    job_id = response.json()["id"]
    fleet.client.wait(job_id)
    assert fleet.client.output(job_id).tail == "from the request\nfrom the job\n"
