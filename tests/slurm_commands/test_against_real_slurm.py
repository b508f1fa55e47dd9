"""The same shell scripts under a real Slurm and under gpudeck must print and write the same.

Both have one node, "node", in the partition "main", with 8 CPUs and 4 GPUs. A script is compared
by its standard output and the files that it leaves, with job ids, dates and its folder masked.
"""

import getpass
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from difflib import unified_diff

import pytest

from gpudeck import JobRequest
from gpudeck_slurm.install import write_commands
from tests.support.slurm import FIRST_JOB_ID, PARTITION, slurm, slurm_daemons  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
SLURM_ACCOUNTING = True

# Slurm's database lags behind its controller, so `recorded` waits for a state to arrive there.
PRELUDE = r"""
script() { name=$1; shift; printf '%s\n' '#!/bin/bash' "$@" > "$name"; }
submit() { id=$(sbatch --parsable "$@"); }
finish() { while [ -n "$(squeue -h -j "$id")" ]; do sleep 1; done; }
exists() { until [ -e "$1" ]; do sleep 0.1; done; }
recorded() { until sacct -nXP -j "$id" -o State | grep -q "$1"; do sleep 1; done; }
fails() { "$@" > /dev/null 2>&1 && echo "accepted: $*" || echo "refused: $*"; }
keys() { tr -s ' ' '\n' | grep -E "^($(IFS='|'; echo "$*"))=" | sort; }
show() { env | keys "${@/#/SLURM_}"; }
export -f keys show exists
"""
JOB_VARIABLES = """JOB_ID JOBID JOB_NAME JOB_PARTITION JOB_USER SUBMIT_DIR JOB_NODELIST NODELIST \
NNODES JOB_NUM_NODES NTASKS NPROCS NTASKS_PER_NODE TASKS_PER_NODE CPUS_PER_TASK CPUS_ON_NODE \
JOB_CPUS_PER_NODE MEM_PER_NODE GPUS_ON_NODE NODEID PROCID LOCALID RESTART_COUNT 'ARRAY_.*'"""
TASK_VARIABLES = """JOB_ID NTASKS NNODES PROCID LOCALID NODEID STEP_ID STEP_NUM_TASKS \
STEP_NODELIST CPUS_PER_TASK"""

SCRIPTS = {
    "variables of a job": f"""
        script job.sh '#SBATCH -J train -n 2 -c 2 --mem=1G' '#SBATCH --gres=gpu:2' \
            "show {JOB_VARIABLES}" 'echo "$@"' 'echo $CUDA_VISIBLE_DEVICES | tr , " " | wc -w' \
            'echo to stderr >&2'
        sbatch -W job.sh one 'two words'
    """,
    "precedence, units and the script as it was": """
        script job.sh '#SBATCH -J directive -t 5 --mem=300 -H --comment="two words"' \
            'echo original' '#SBATCH -c 3'
        SBATCH_JOB_NAME=variable SBATCH_TIMELIMIT=7 submit -t 90 job.sh
        script job.sh 'echo edited'
        squeue -j $id -o '%j|%l|%m|%c|%k|%T|%r|%o|%Z'
        scontrol release $id; finish
    """,
    "a sparse, throttled array": f"""
        script job.sh "show {JOB_VARIABLES}" 'echo error >&2'
        submit -H -a 1,3-4%2 -t 0-1:30 --mem=100 -o %x-%A_%3a.out -e %u-%a.err job.sh
        squeue -j $id; squeue -r -l -j $id | tail -n +2; squeue -j ${{id}}_3 -O ArrayTaskID,State:.9
        recorded PENDING; sacct -o JobID,State,NodeList --parsable2 -j $id
        scancel ${{id}}_3; squeue -h -j $id -o %i
        scontrol release $id; finish
    """,
    "tasks and their files": f"""
        script task.sh "show {TASK_VARIABLES}"
        script job.sh '#SBATCH --ntasks-per-node=2 -c 1' 'srun -o %j_%t.log bash task.sh' \
            'srun -l echo hello | sort' 'srun -n1 sh -c "exit 4" 2> /dev/null; echo $?'
        sbatch -W job.sh
    """,
    "ends and dependencies": """
        submit -H -t 2 -c 2 --mem=200 -J a-name-of-some-length --wrap 'exit 3'; first=$id
        # If a job's end reaches Slurm's database first, the record lacks its name and its limits.
        recorded PENDING; scontrol release $id
        submit -d afternotok:$first -o after.out --wrap 'echo after a failure'; finish
        id=$first; recorded FAILED
        sacct -j $id -o JobID,JobName,Partition,AllocCPUS,State,ExitCode
        sacct -j $id -X -p -o user,timelimit,timelimitraw,submit,end,nodelist,reqmem,alloctres
        sacct -j $id.batch -b -n; sacct -X -n -j $id -o jobid%8,state%-12,jobname%5,nnodes
        squeue -h -t all -j $id -o '%i %t %T %R'
        sbatch -W -o /dev/null --wrap 'exit 5'; echo $?
    """,
    "a running job, signalled and cancelled": """
        script job.sh 'trap "touch signalled" USR1' 'touch started' 'while :; do sleep 0.2; done'
        submit -t 10 -c 2 --mem=2G --gres=gpu:1 --no-requeue -o /dev/null job.sh; exists started
        squeue --noheader -o '%i %t %N %C %D %b %B %u' -t all -u $USER -j $id
        scontrol show job $id | keys JobId JobName UserId JobState Reason Requeue Restarts \
            BatchFlag ExitCode TimeLimit StartTime Partition NodeList BatchHost NumNodes NumCPUs \
            NumTasks CPUs/Task MinMemoryNode Command WorkDir StdOut StdErr StdIn TresPerNode
        fails scontrol requeue $id
        scancel --batch --signal=USR1 $id; exists signalled
        scancel $id; finish; recorded CANCELLED; sacct -nXP -j $id -o State,ExitCode
    """,
    "a job that requeues itself": """
        script job.sh 'show RESTART_COUNT' 'squeue -h -j $SLURM_JOB_ID -o %T' \
            '[ $SLURM_RESTART_COUNT ] || { scontrol requeue $SLURM_JOB_ID; exit 1; }' 'touch done'
        submit -e /dev/null --open-mode=append job.sh
        # Slurm would keep the job waiting for two minutes.
        until [ -e done ]; do scontrol update JobId=$id StartTime=now 2> /dev/null; sleep 2; done
        recorded COMPLETED; sacct -nXPD -j $id -o JobID,State
    """,
    "exported variables": """
        export KEPT=1
        script job.sh 'echo ${KEPT-unset} ${ADDED-unset}'
        sbatch -o all.out --export=ALL,ADDED=2 job.sh
        sbatch -W -o some.out --export=ADDED=3 job.sh
        until [ -s all.out ]; do sleep 0.1; done
    """,
    "hosts and refusals": """
        sinfo -p main -o '%.10R %.5a %.6D %4c %N'
        scontrol show hostnames 'gpu[08-10,12],head'; scontrol show hostlist a2,a1,a3,a4,b
        fails squeue -j 99999; fails scancel; fails scancel 99999; fails scontrol show job 99999
        fails sbatch -p nowhere --wrap true; fails sbatch -t soon --wrap true
        fails sbatch --gres=gpu:9 --wrap true
    """,
}


def run_script(script, folder, env):
    """Return a script's exit code, what it printed and the files that it left, as masked lines."""
    folder.mkdir(parents=True)
    command = ["timeout", "300", "bash", "-c", PRELUDE + script]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    print(folder, done.stderr)

    def mask(text):
        text = re.sub(r"\d{4}-\d\d-\d\dT[\d:]{8}", "TIME", text.replace(str(folder), "FOLDER"))
        return re.sub(rf"(?<!\d){FIRST_JOB_ID // 100}\d\d(?!\d)", "JOB", text)

    lines = [f"exit code {done.returncode}", *done.stdout.splitlines()]
    for path in sorted(folder.iterdir()):
        lines += [f"file {path.name}", *path.read_text().splitlines()]
    return list(map(mask, lines))


def test_scripts_print_and_write_the_same(slurm, fleet, tmp_path):  # noqa: F811
    cards = ",".join(["24G"] * 4)
    config = f"[agent]\ntags = ['{PARTITION}']\n"
    fleet.start_agent("node", "--cpus", 8, "--simulate-gpus", cards, config=config)
    # Use up ids, so that ours can be told from other numbers, as Slurm's can.
    fleet.client.submit_array(JobRequest(cmd=["true"], count=FIRST_JOB_ID - 1, hold=True))
    write_commands(tmp_path / "bin")
    shared = {"HOME": str(tmp_path), "USER": getpass.getuser(), "SBATCH_PARTITION": PARTITION}
    envs = {
        "slurm": shared | slurm.env,
        "gpudeck": shared | fleet.env | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"},
    }
    with ThreadPoolExecutor(2 * len(SCRIPTS)) as pool:
        results = {
            (name, system): pool.submit(run_script, script, tmp_path / system / str(number), env)
            for number, (name, script) in enumerate(SCRIPTS.items())
            for system, env in envs.items()
        }
    differences = []
    for name in SCRIPTS:
        real, ours = results[name, "slurm"].result(), results[name, "gpudeck"].result()
        assert real[0] == "exit code 0", (name, real)
        differences += unified_diff(real, ours, f"Slurm: {name}", "gpudeck", lineterm="")
    assert not differences, "\n".join(differences)
