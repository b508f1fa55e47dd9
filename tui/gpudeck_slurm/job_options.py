"""The options of `sbatch` and `srun`: which exist, what becomes of each, and how to read them.

Every option of Slurm's is in one of four tables. It is honoured; or harmless, since it changes
nothing that the job gets; or accepted with a warning; or refused by name.
"""

import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeVar

from gpudeck.errors import BadValue, GpudeckError, did_you_mean
from gpudeck_slurm.messages import VERSION_LINE, unsupported
from gpudeck_slurm.option_values import parse_tres_per_task

T = TypeVar("T")
Program = Literal["sbatch", "srun"]

# As for getopt, NAME= needs a value. NAME? may have one, but only joined to it.
_HONOURED = """
    account= begin= chdir= comment= constraint= cpus-per-gpu= cpus-per-task= deadline= dependency=
    distribution= error= exclude= exclusive? export= gpu-bind= gpus= gpus-per-node= gpus-per-task=
    gres= help hold input= job-name= mem= mem-per-cpu= mem-per-gpu= mincpus= nice? nodelist= nodes=
    ntasks= ntasks-per-gpu= ntasks-per-node= open-mode= output= overcommit partition= propagate?
    quiet signal= test-only time= tres-per-task= usage version
"""
_HARMLESS = """
    acctg-freq= contiguous cpu-freq= delay-boot= extra= get-user-env? gpu-freq= gres-flags= hint=
    mail-user= mcs-label= mem-bind= no-kill? ntasks-per-core= ntasks-per-socket= oversubscribe
    power= prefer= profile= spread-job switches= threads-per-core= time-min= use-min-nodes verbose
    wait-all-nodes= wckey=
"""
# The options that only one of the two programs has. Each is honoured or harmless.
_PROGRAM_OPTIONS: dict[Program, str] = {
    "sbatch": "array= ignore-pbs kill-on-invalid-dep= no-requeue parsable requeue wait wrap=",
    "srun": """
        exact immediate? jobid= kill-on-bad-exit? label mpi= overlap pty? relative= unbuffered wait=
        accel-bind= cpu-bind= disable-status msg-timeout= preserve-env quit-on-interrupt
        slurmd-debug= threads=
    """,
}
_NOT_CHECKED = "hosts are not chosen by their sockets and cores"
_WARNED = {
    "clusters=": "there is one cluster",
    "cores-per-socket=": _NOT_CHECKED,
    "extra-node-info=": _NOT_CHECKED,
    "mail-type=": "`gpudeck notify` sets up messages about your jobs",
    "qos=": "priority and limits come from the job's project, which --account names",
    "sockets-per-node=": _NOT_CHECKED,
    "tmp=": "free disk space is not checked",
}
_NO_HETJOBS = "heterogeneous jobs do not exist here; submit the parts as separate jobs"
_NO_CONTAINERS = "start the container in the script, or use `gpudeck submit --image`"
_NO_HOOKS = "put those commands in a script that srun runs"
_REFUSED = {
    **dict.fromkeys(("het-group=", "pack-group="), _NO_HETJOBS),
    **dict.fromkeys(("container=", "container-image=", "container-mounts="), _NO_CONTAINERS),
    **dict.fromkeys(("prolog=", "epilog=", "task-prolog=", "task-epilog="), _NO_HOOKS),
    **dict.fromkeys(("bb=", "bbf="), "there are no burst buffers"),
    **dict.fromkeys(("bcast?", "send-libs?"), "keep the program in a shared folder"),
    **dict.fromkeys(("uid=", "gid="), "a job runs with its owner's rights"),
    **dict.fromkeys(("core-spec=", "thread-spec="), "no cores are set aside"),
    **dict.fromkeys(("batch=", "cluster-constraint="), "use --constraint"),
    "export-file=": "use --export",
    "gpus-per-socket=": "use --gpus-per-node",
    "licenses=": "licenses are not counted; limit an array with --array=0-9%2",
    "multi-prog": "choose the program by $SLURM_PROCID in a script",
    "network=": "give the hosts of that network a tag, and use --constraint",
    "nodefile=": "use --nodelist",
    "priority=": "use --nice",
    "reboot": "hosts are never rebooted",
    "reservation=": "reservations have no names; a booking applies to its owner's jobs by itself",
    "resv-ports?": "MPI is not supported",
    "x11?": "use `gpudeck ssh` to reach a running job",
}
_SHORT = """
    A:account B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir d:dependency e:error
    F:nodefile G:gpus H:hold h:help i:input J:job-name k:no-kill L:licenses M:clusters
    m:distribution N:nodes n:ntasks O:overcommit o:output p:partition Q:quiet q:qos S:core-spec
    s:oversubscribe t:time V:version v:verbose W:wait w:nodelist x:exclude a:array E:preserve-env
    I:immediate K:kill-on-bad-exit l:label r:relative T:threads u:unbuffered X:disable-status
"""
_OLD_NAMES = {
    "cluster": "clusters",
    "cpu_bind": "cpu-bind",
    "mem_bind": "mem-bind",
    "tasks": "ntasks",
    "tasks-per-node": "ntasks-per-node",
    "workdir": "chdir",
}
# Each of these has a variable, SBATCH_NAME or SLURM_NAME, unless another name follows a colon.
_VARIABLES: dict[Program, str] = {
    "sbatch": """
        account array:ARRAY_INX batch clusters constraint container core-spec cpus-per-gpu
        distribution error exclusive export gpu-bind gpus gpus-per-node gpus-per-task gres
        ignore-pbs input job-name mem:MEM_PER_NODE mem-per-cpu mem-per-gpu network no-requeue
        open-mode output overcommit partition qos requeue reservation signal time:TIMELIMIT
        tres-per-task wait
    """,
    "srun": """
        account constraint cpus-per-task distribution exact exclusive gpu-bind gpus gpus-per-node
        gpus-per-task gres kill-on-bad-exit:KILL_BAD_EXIT label:LABELIO mem:MEM_PER_NODE mem-per-cpu
        mem-per-gpu mpi:MPI_TYPE nodes:NNODES ntasks ntasks-per-node open-mode overcommit overlap
        partition qos reservation time:TIMELIMIT unbuffered:UNBUFFEREDIO
    """,
}
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
# A later source that gives one of a group replaces whichever an earlier source gave.
_ALTERNATIVES = (_MEMORY_OPTIONS, ("requeue", "no-requeue"))


class Options(dict[str, str]):
    """Options by their long names, with their values as typed. A switch has an empty value."""

    def read(self, name: str, parse: Callable[[str], T]) -> T | None:
        """Return an option's parsed value, or None if it is not given. Errors name the option."""
        try:
            return parse(self[name]) if name in self else None
        except BadValue as error:
            raise GpudeckError(f"Invalid --{name} specification: {error}") from None

    def over(self, earlier: Mapping[str, str]) -> "Options":
        """Return these options, with the gaps filled from a source of lower precedence."""
        replaced = {name for group in _ALTERNATIVES if self.keys() & group for name in group}
        return Options({k: v for k, v in earlier.items() if k not in replaced} | self)


def parse_arguments(program: Program, words: Sequence[str]) -> tuple[Options, list[str]]:
    """Read the options up to the first operand, and return them with the remaining words.

    These are getopt_long's rules. Neither argparse nor Python's getopt before 3.14 knows a value
    that is optional and must be joined to its option, as in `--exclusive=user`.
    """
    known = _known_options(program)
    options = Options()
    rest = list(reversed(words))
    while rest and rest[-1].startswith("-") and rest[-1] != "-":
        word = rest.pop()
        if word == "--":
            break
        is_long = word.startswith("--")
        name, value = _long_option(word, known) if is_long else _short_option(word, known)
        if value is not None and not known[name]:
            if is_long:
                raise GpudeckError(f"option '--{name}' doesn't allow an argument")
            rest.append(f"-{value}")  # more switches, as in -lu
            value = None
        if value is None and known[name] == "=":
            if not rest:
                raise GpudeckError(f"option '--{name}' requires an argument")
            value = rest.pop()
        options[name] = value or ""
    return options, rest[::-1]


def options_from_variables(program: Program, environ: Mapping[str, str]) -> Options:
    """Return the options that SBATCH_* variables give, or SLURM_* ones for srun."""
    prefix = "SBATCH_" if program == "sbatch" else "SLURM_"
    known = _known_options(program)
    options = Options()
    for entry in _VARIABLES[program].split():
        name, _, own_suffix = entry.partition(":")
        value = environ.get(prefix + (own_suffix or name.upper().replace("-", "_")))
        is_switch = known[name] != "="
        if value is not None and (value.lower() not in ("0", "no") if is_switch else value):
            options[name] = "" if is_switch else value
    return options


def expand_tres_per_task(options: Options) -> Options:
    """Return the options with `--tres-per-task` read as `--cpus-per-task` and `--gpus-per-task`."""
    return options.over(options.read("tres-per-task", parse_tres_per_task) or {})


def check_options(options: Options, operands: Sequence[str] = ()) -> list[str]:
    """Refuse what cannot be honoured, and return a warning for each option that has no effect."""
    if operands[:1] == [":"] or "hetjob" in options:
        raise GpudeckError(_NO_HETJOBS)
    for entry, why in _REFUSED.items():
        if entry.rstrip("=?") in options:
            raise unsupported(entry.rstrip("=?"), why)
    if options.get("mpi", "none") != "none":
        raise unsupported(f"mpi={options['mpi']}", "tasks get no PMI server; try torchrun")
    if not re.match(r"(\*|block|cyclic|(no)?pack)($|[:,])", options.get("distribution", "*"), re.I):
        raise unsupported(f"distribution={options['distribution']}", "use block or cyclic")
    if re.search("(map|mask)_gpu", options.get("gpu-bind", "")):
        raise unsupported(f"gpu-bind={options['gpu-bind']}", "use --gpus-per-task")
    memory = [f"--{name}" for name in _MEMORY_OPTIONS if name in options]
    if len(memory) > 1:
        raise GpudeckError(f"{' and '.join(memory)} are mutually exclusive; give one.")
    names = ((entry.rstrip("="), why) for entry, why in _WARNED.items())
    warnings = [
        f"--{name} has no effect: {why}"
        for name, why in names
        if options.get(name, "none").lower() != "none"
    ]
    if options.get("kill-on-invalid-dep") == "no":
        warnings.append("a job whose dependency can no longer be met is always cancelled")
    return warnings


def print_help_or_version(program: Program, flags: Options, operands: str) -> bool:
    """Print the answer to `--help` or `--version`, and return whether either was given."""
    if "version" in flags:
        print(VERSION_LINE)
    elif flags.keys() & {"help", "usage"}:
        print(_help_text(program, operands))
    return bool(flags.keys() & {"help", "usage", "version"})


def _help_text(program: Program, operands: str) -> str:
    names = sorted(
        entry.rstrip("=?") for entry in f"{_HONOURED} {_PROGRAM_OPTIONS[program]}".split()
    )
    listed = textwrap.fill(" ".join(f"--{name}" for name in names), 96, break_on_hyphens=False)
    return (
        f"Usage: {program} [OPTIONS...] {operands}\n\n"
        f"This is gpudeck's {program}. These options mean what they do in Slurm:\n\n{listed}\n\n"
        "Any other is accepted if it is harmless, and otherwise refused; see docs/migrating.md."
    )


def _known_options(program: Program) -> dict[str, str]:
    """Return by name whether each option needs a value ("="), may have one ("?") or has none."""
    entries = [*f"{_HONOURED} {_HARMLESS} {_PROGRAM_OPTIONS[program]}".split(), *_WARNED, *_REFUSED]
    return {entry.rstrip("=?"): entry[-1] if entry[-1] in "=?" else "" for entry in entries}


def _long_option(word: str, known: Mapping[str, str]) -> tuple[str, str | None]:
    typed, equals, value = word[2:].partition("=")
    typed = _OLD_NAMES.get(typed, typed)
    matches = [typed] if typed in known else [name for name in known if name.startswith(typed)]
    if not matches:
        guess = did_you_mean(f"--{typed}", [f"--{name}" for name in known])
        raise GpudeckError(f"unrecognized option {word[:80]!r}{guess}")
    if len(matches) > 1:
        choices = " ".join(f"--{name}" for name in sorted(matches)[:12])
        raise GpudeckError(f"option '--{typed}' is ambiguous; possibilities: {choices}")
    return matches[0], value if equals else None


def _short_option(word: str, known: Mapping[str, str]) -> tuple[str, str | None]:
    name = next((each[2:] for each in _SHORT.split() if each[0] == word[1]), None)
    if name is None or name not in known:
        raise GpudeckError(f"invalid option -- {word[1]!r}")
    return name, word[2:] or None
