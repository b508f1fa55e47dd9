"""Finds the program that a command really runs, behind launchers, shells and interpreters.

Estimates, timelines and the check for a broken host all compare jobs by that program. The result is
only a label: nothing here changes what runs, so a wrong guess is harmless.
"""

import re
import shlex
from collections.abc import Sequence
from functools import lru_cache
from posixpath import basename
from typing import NamedTuple

Words = tuple[str, ...]


class _Launcher(NamedTuple):
    """A program that runs another one."""

    switches: str = ""
    """The options that take no value; any other option takes one."""
    verbs: str = ""
    """The subcommands, if any, with which the program runs another: `run` for uv."""
    operands: int = 0
    """How many words stand between the launcher's options and the command."""


_TORCHRUN = _Launcher("--standalone --no-python --run-path --use-env")
_MPI = _Launcher("--allow-run-as-root --oversubscribe --tag-output --use-hwthread-cpus -q -v")
_CONDA = _Launcher("--no-capture-output --live-stream --dev -v", "run")
_PROJECT = _Launcher("--frozen --locked -q -v", "run")
_APPTAINER = _Launcher("--nv --rocm --cleanenv --containall --no-home --fakeroot -e -C", "exec", 1)
_UV_SWITCHES = (
    "--frozen --locked --no-sync --no-project --isolated --active --offline --all-extras --dev"
    " --no-dev --all-groups --all-packages --exact --no-cache --script --quiet -s -n -q -v"
)
_LAUNCHERS = {
    "accelerate": _Launcher(
        "--multi-gpu --cpu --tpu --use-deepspeed --use-fsdp --no-python --debug --quiet -q",
        "launch",
    ),
    "apptainer": _APPTAINER,
    "conda": _CONDA,
    "deepspeed": _Launcher("--no-python --no-local-rank --force-multi --bind-cores-to-rank"),
    "env": _Launcher("-i - --ignore-environment"),
    "exec": _Launcher(),
    "hatch": _PROJECT,
    "horovodrun": _Launcher("--gloo --mpi --verbose"),
    "ionice": _Launcher("-t"),
    "mamba": _CONDA,
    "micromamba": _CONDA,
    "mpiexec": _MPI,
    "mpirun": _MPI,
    "nice": _Launcher(),
    "nohup": _Launcher(),
    "numactl": _Launcher("-l --localalloc"),
    "pdm": _PROJECT,
    "pipenv": _PROJECT,
    "pixi": _PROJECT,
    "poetry": _PROJECT,
    "singularity": _APPTAINER,
    "srun": _Launcher("-l -u --label --unbuffered --exclusive --overlap --pty"),
    "stdbuf": _Launcher(),
    "taskset": _Launcher("-c -a --cpu-list", operands=1),
    "time": _Launcher("-p -v --verbose"),
    "timeout": _Launcher("--foreground --preserve-status -v", operands=1),
    "torch.distributed.launch": _TORCHRUN,
    "torch.distributed.run": _TORCHRUN,
    "torchrun": _TORCHRUN,
    "uv": _Launcher(_UV_SWITCHES, "run"),
    "uvx": _Launcher(_UV_SWITCHES),
    "xvfb-run": _Launcher("-a"),
}
_PYTHON = re.compile(r"(python|pypy|ipython)[\d.]*")
_OTHER_INTERPRETERS = frozenset({"Rscript", "julia", "node", "perl", "ruby"})
_SHELLS = frozenset({"bash", "dash", "fish", "ksh", "sh", "zsh"})
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SHELL_WORDS = frozenset({"do", "then", "else", "{", "!"})
_SETUP_COMMANDS = re.compile(
    r"\.|\[\[?|\}|cat|cd|cp|date|done|echo|eval|exit|export|fi|for|hostname|if|ls|mkdir|module|mv"
    r"|nvidia-smi|popd|printf|pushd|pwd|rm|set|source|tee|test|touch|trap|ulimit|unset|wait|while"
    r"|conda|mamba|micromamba|git|pip3?|uv"
)
_MOST_LAYERS = 12
_LONGEST_SCRIPT = 4096
_LONGEST_KIND = 60


def command_kind(cmd: Sequence[str]) -> str:
    """Return the label that groups commands: `train.py` for `uv run python train.py --lr 1`."""
    words = inner_command(cmd)
    if not words:
        return ""
    return (basename(words[0]) or words[0])[:_LONGEST_KIND]


def inner_command(cmd: Sequence[str]) -> Words:
    """Return the program that does the work, with its own arguments."""
    return _unwrap(tuple(cmd), _MOST_LAYERS)


def _unwrap(words: Words, layers: int) -> Words:
    """Strip at most `layers` wrappers from the front of a command."""
    for left in reversed(range(layers)):
        inner = _strip_wrapper(words, left) if words else ()
        if not inner:
            break
        words = inner
    return words


def _strip_wrapper(words: Words, layers: int) -> Words:
    """Return the command under the outermost wrapper, or nothing if there is no wrapper."""
    program, rest = basename(words[0]), words[1:]
    if _ASSIGNMENT.match(words[0]) or program in _SHELL_WORDS:
        return rest
    if program in _SHELLS:
        return _after_shell(rest, layers)
    if _PYTHON.fullmatch(program):
        return _after_python(rest)
    if program in _OTHER_INTERPRETERS:
        return () if "-e" in rest else _from_first_operand(rest)
    launcher = _LAUNCHERS.get(program)
    return _after_launcher(launcher, rest) if launcher else ()


def _from_first_operand(words: Words) -> Words:
    return next((words[i:] for i, word in enumerate(words) if not word.startswith("-")), ())


def _after_python(words: Words) -> Words:
    """Return the script or module that Python's arguments name; nothing for `-c` or stdin."""
    index = 0
    while index < len(words) and words[index].startswith("-"):
        option = words[index]
        if option in ("-W", "-X"):
            index += 1
        elif option == "-" or re.fullmatch(r"-[a-zA-Z]?c", option):
            return ()
        elif option.startswith("-m") and option != "-m":
            return (option[2:], *words[index + 1 :])
        index += 1
    return words[index:]


def _after_shell(words: Words, layers: int) -> Words:
    """Return the script that a shell's arguments name, or the main step of its `-c` line."""
    index, inline = 0, False
    while index < len(words) and words[index].startswith(("-", "+")):
        letters = "" if words[index].startswith("--") else words[index]
        inline = inline or "c" in letters
        index += 2 if letters.endswith("o") else 1
    if inline and index < len(words):
        return _main_step(words[index][:_LONGEST_SCRIPT], layers)
    return words[index:]


def _after_launcher(launcher: _Launcher, words: Words) -> Words:
    switches = launcher.switches.split()
    words = _skip_options(words, switches)
    if launcher.verbs:
        if not words or words[0] not in launcher.verbs.split():
            return ()
        words = _skip_options(words[1:], switches)
    return words[launcher.operands :]


def _skip_options(words: Words, switches: list[str]) -> Words:
    """Drop a launcher's leading options, together with the values that they seem to take."""
    index = 0
    while index < len(words) and words[index].startswith("-"):
        option = words[index].replace("_", "-")
        index += 1
        if option in ("--", "-m", "--module"):
            break
        has_value = "=" in option or re.fullmatch(r"-\w?\d+|-[oei][A-Z]", option)
        following = words[index] if index < len(words) else "-"
        is_value = not following.startswith("--") and not following.endswith((".py", ".sh"))
        if is_value and not has_value and option not in switches:
            index += 1
    return words[index:]


def _main_step(script: str, layers: int) -> Words:
    """Return the first step of a shell line that is more than set-up.

    A `sleep` counts only when there is no other work.
    """
    steps = [_unwrap(step, layers // 2) for step in _steps(script)]
    steps = [step for step in steps if not _ASSIGNMENT.match(step[0])]
    work = [step for step in steps if not _SETUP_COMMANDS.fullmatch(basename(step[0]))]
    busy = [step for step in work if step[0] != "sleep"]
    candidates = busy or work or steps[-1:]
    return candidates[0] if candidates else ()


@lru_cache(maxsize=256)
def _steps(script: str) -> tuple[Words, ...]:
    """Split a shell line into its simple commands."""
    lexer = shlex.shlex(script.replace("\\\n", " "), posix=True, punctuation_chars="();|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    try:
        tokens = list(lexer)
    except ValueError:
        tokens = script.split()
    steps: list[list[str]] = [[]]
    for previous, token in zip(["", *tokens], tokens, strict=False):
        if token and not token.strip("();|&\n") and not previous.endswith(">"):
            steps.append([])
        else:
            steps[-1].append(token)
    return tuple(tuple(step) for step in steps if step and not step[0].startswith("#"))
