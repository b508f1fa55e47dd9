"""Finds the ways in which a command line would not do what its author meant.

These are placeholders that are unknown, unused or unsafe in a shell line, and DeepSpeed flags that
would make the job use other cards than its own.
"""

import re
from collections.abc import Sequence
from itertools import islice
from posixpath import basename

from gpudeck.errors import did_you_mean
from gpudeck.submitting.placeholders import NAMED_PLACEHOLDER
from gpudeck.submitting.shell import command_words
from gpudeck_broker.core import arrays
from gpudeck_broker.core.draft import JobDraft

# Python, awk, jq and the like have braces of their own, as in print(f"{x}").
_LOOKS_LIKE_CODE = re.compile(r"[(;\n]|\{print\}")
_PLACEHOLDERS_NAMED = 5
_LAUNCHERS_CHECKED = 5
_LONGEST_VALUE_SHOWN = 60

_DEEPSPEED = ("deepspeed", "ds", "deepspeed.launcher.runner")
# The launcher's flags that take no value.
_DEEPSPEED_SWITCHES = re.compile(
    r"--(module|no_python|no_local_rank|no_ssh|no_ssh_check|force_multi|save_pid"
    r"|elastic_training|bind_cores_to_rank|quiet)|-q"
)
# With any of these, DeepSpeed's launcher picks cards by their numbers on the host.
_DEEPSPEED_CARD_FLAGS = (
    *("--num_gpus", "--num_accelerators", "--num_nodes"),
    *("--include", "-i", "--exclude", "-e", "--hostfile", "-H"),
)


def check_command(draft: JobDraft) -> None:
    """Add the problems of the command and its placeholders to the draft."""
    _check_sweep_values(draft)
    for key in arrays.unused_sweep_keys(draft.spec):
        draft.warn("sweep", f"Nothing uses the sweep key {key!r}; write {{{key}}} in the command.")
    _check_unknown_placeholders(draft)
    _check_deepspeed(draft)


def _check_sweep_values(draft: JobDraft) -> None:
    """Refuse a sweep value that its place in a shell line cannot hold as data."""
    values = {axis.key: axis.values for axis in draft.spec.request.sweep}
    for slot in dict.fromkeys(arrays.shell_slots(draft.spec)):
        for value in values.get(slot.key, ()):
            objection = slot.objection(value)
            if objection:
                draft.refuse(
                    "cmd",
                    f"{{{slot.key}}} is used {slot.context.value}, and its value "
                    f"{value[:_LONGEST_VALUE_SHOWN]!r} {objection}. Begin the line with "
                    f"v={{{slot.key}}}; and use $v there, or write {{{slot.key}:raw}} to insert "
                    "the value as shell code.",
                )
                return


def _check_unknown_placeholders(draft: JobDraft) -> None:
    """Warn of a `{name}` that looks like a placeholder but has no value."""
    request = draft.spec.request
    if request.slurm or not any("{" in word for word in request.cmd):
        return
    keys = arrays.placeholder_keys(request)
    words = (word for word in command_words(request.cmd) if not _LOOKS_LIKE_CODE.search(word))
    names = dict.fromkeys(name for word in words for name in NAMED_PLACEHOLDER.findall(word))
    unknown = [name for name in names if name not in keys]
    for name in unknown[:_PLACEHOLDERS_NAMED]:
        if request.sweep:
            cause = f"The sweep has no key {name!r}{did_you_mean(name, keys)}"
        elif name == "i":
            cause = "This job is not an array"
        else:
            cause = "This job has no sweep"
        draft.warn("cmd", f"{cause}, so {{{name}}} stays as it is.")


def _check_deepspeed(draft: JobDraft) -> None:
    """Warn of a DeepSpeed flag that makes its launcher ignore the cards that the job is given."""
    cmd = draft.spec.request.cmd
    if not any(name in word for word in cmd for name in _DEEPSPEED):
        return
    words = command_words(cmd)
    starts = (index for index, word in enumerate(words) if basename(word) in _DEEPSPEED)
    for start in islice(starts, _LAUNCHERS_CHECKED):
        flag = _deepspeed_card_flag(words[start + 1 :])
        if flag:
            draft.warn(
                "cmd",
                f"With {flag}, deepspeed ignores CUDA_VISIBLE_DEVICES and may take other jobs' "
                f"GPUs. Leave {flag} out; deepspeed then uses the GPUs that this job is given.",
                keep_on_job=True,
            )
            return


def _deepspeed_card_flag(arguments: Sequence[str]) -> str | None:
    """Return the first launcher flag, ahead of the training script, that picks cards."""
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            break
        flag, equals, value = word.partition("=")
        if not equals and not _DEEPSPEED_SWITCHES.fullmatch(flag):
            value = next(words, "")
        if flag in _DEEPSPEED_CARD_FLAGS and (flag, value) != ("--num_nodes", "1"):
            return flag
    return None
