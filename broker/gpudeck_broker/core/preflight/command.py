"""Finds the ways in which a command would not do what its author meant."""

import re
from collections.abc import Sequence
from itertools import islice
from posixpath import basename

from gpudeck.errors import did_you_mean
from gpudeck.submitting.placeholders import NAMED_PLACEHOLDER
from gpudeck.submitting.shell import command_words
from gpudeck_broker.core import arrays
from gpudeck_broker.core.draft import Draft

# Python, awk, jq and the like have braces of their own, as in print(f"{x}").
_LOOKS_LIKE_CODE = re.compile(r"[(;\n]|\{print\}")
_MOST_NAMED = 5
_LONGEST_VALUE_SHOWN = 60

_DEEPSPEED = ("deepspeed", "ds", "deepspeed.launcher.runner")
_DEEPSPEED_SWITCHES = re.compile(
    r"--(module|no_python|no_local_rank|no_ssh|no_ssh_check|force_multi|save_pid"
    r"|elastic_training|bind_cores_to_rank|quiet)|-q"
)
# With any of these, DeepSpeed's launcher picks cards by their numbers on the host.
_DEEPSPEED_CARD_FLAGS = (
    *("--num_gpus", "--num_accelerators", "--num_nodes"),
    *("--include", "-i", "--exclude", "-e", "--hostfile", "-H"),
)


def check_command(draft: Draft) -> None:
    """Add the problems of the command and its placeholders to the draft."""
    _check_values(draft)
    for key in arrays.unused_keys(draft.spec):
        draft.warn("sweep", f"Nothing uses the sweep key {key!r}; write {{{key}}} in the command.")
    _check_unknown_placeholders(draft)
    _check_deepspeed(draft)


def _check_values(draft: Draft) -> None:
    """Refuse a sweep value that its place in a shell line cannot hold as data."""
    values = {axis.key: axis.values for axis in draft.spec.request.sweep}
    for slot in dict.fromkeys(arrays.shell_slots(draft.spec)):
        for value in values.get(slot.key, ()):
            if objection := slot.objection(value):
                draft.refuse(
                    "cmd",
                    f"{{{slot.key}}} stands {slot.context.value}, and its value "
                    f"{value[:_LONGEST_VALUE_SHOWN]!r} {objection}. Begin the line with "
                    f"v={{{slot.key}}}; and use $v there, or write {{{slot.key}:raw}} to insert "
                    "the value as shell code.",
                )
                return


def _check_unknown_placeholders(draft: Draft) -> None:
    request = draft.spec.request
    if not any("{" in word for word in request.cmd):
        return
    keys = arrays.placeholder_keys(request)
    words = (word for word in command_words(request.cmd) if not _LOOKS_LIKE_CODE.search(word))
    names = dict.fromkeys(name for word in words for name in NAMED_PLACEHOLDER.findall(word))
    for name in [name for name in names if name not in keys][:_MOST_NAMED]:
        if request.sweep:
            cause = f"The sweep has no key {name!r}{did_you_mean(name, keys)}"
        elif name == "i":
            cause = "This job is not an array"
        else:
            cause = "This job has no sweep"
        draft.warn("cmd", f"{cause}, so {{{name}}} stays as it is.")


def _check_deepspeed(draft: Draft) -> None:
    cmd = draft.spec.request.cmd
    if not any(name in word for word in cmd for name in _DEEPSPEED):
        return
    words = command_words(cmd)
    starts = (place for place, word in enumerate(words) if basename(word) in _DEEPSPEED)
    for start in islice(starts, _MOST_NAMED):
        if flag := _deepspeed_card_flag(words[start + 1 :]):
            draft.warn(
                "cmd",
                f"With {flag}, deepspeed ignores CUDA_VISIBLE_DEVICES and may take other jobs' "
                f"GPUs. Leave {flag} out; deepspeed then uses the GPUs that this job is given.",
                lasts=True,
            )
            return


def _deepspeed_card_flag(arguments: Sequence[str]) -> str | None:
    """Search the launcher's own flags, which end at the name of the training script."""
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
