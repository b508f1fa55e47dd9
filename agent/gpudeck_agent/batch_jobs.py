"""What is special about the plan of a job from `sbatch` or `srun`, and of any job with a script."""

import json
import shlex
import sys
from pathlib import Path

from gpudeck.models.agent import Assignment
from gpudeck_agent.supervisor.plan import PYTHON_FLAGS, Plan

_STEP_RUNNER_CODE = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from gpudeck_agent.supervisor.step import main; main(sys.argv[2:])"
)
_IMPORT_ROOT = str(Path(__file__).parents[1])


def with_script(plan: Plan) -> Plan:
    """Return the plan that runs the job's own copy of its script.

    The interpreter is named here, and not left to the kernel, since /tmp may forbid execution.
    """
    assert plan.script
    interpreter = plan.script.partition("\n")[0].removeprefix("#!").strip().split(None, 1)
    path = f"{plan.tmp_dir}/batch_script"
    return plan.replace(script_path=path, cmd=[*interpreter, path, *plan.cmd[1:]])


def with_slurm_behaviour(plan: Plan, assignment: Assignment) -> Plan:
    """Return the plan with Slurm's rules for output and signals, and with what `srun` needs."""
    slurm = assignment.slurm
    assert slurm
    runner = [sys.executable, *PYTHON_FLAGS, "-c", _STEP_RUNNER_CODE, _IMPORT_ROOT]
    # A copy, since tools such as Snakemake clear these variables before they call srun.
    allocation = {name: value for name, value in plan.env.items() if name.startswith("SLURM")}
    for_srun = {
        "GPUDECK_STEP_RUNNER": shlex.join(runner),
        "GPUDECK_STEP_DIR": plan.tmp_dir or "",
        "GPUDECK_ALLOCATION": json.dumps(allocation),
    }
    return plan.replace(
        env=plan.env | for_srun,
        append=slurm.open_mode == "append" or (plan.append and slurm.open_mode is None),
        logs_own_files=True,
        warns="script" if slurm.signal_script else "steps",
        waits_for_sessions=bool(assignment.group and assignment.group.holds_only),
    )
