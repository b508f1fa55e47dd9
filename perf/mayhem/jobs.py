"""Jobs that write down their own starts, output and exit code, apart from gpudeck."""

import random
from pathlib import Path

from gpudeck import JobRequest

# $1 names the job, $2 is its exit code, and the rest are pairs of bytes to print and a pause.
# A job with a whole card holds a folder named after it, so that a second holder leaves a mark.
_SCRIPT = """
name=$1 code=$2 card="cards/$CHAOS_HOST-$CUDA_VISIBLE_DEVICES"; shift 2
echo "$GPUDECK_JOB_ID $GPUDECK_ATTEMPT" >> "$name.starts"
[ -z "$CUDA_VISIBLE_DEVICES" ] || mkdir "$card" 2>/dev/null || touch "$name.shared"
[ -z "$CHAOS_STRAY" ] || setsid sleep 600 >/dev/null 2>&1 &
while [ $# -gt 0 ]; do
    head -c "$1" /dev/urandom | tee -a "$name.output"
    sleep "$2"; shift 2
done
[ -z "$CUDA_VISIBLE_DEVICES" ] || rmdir "$card" 2>/dev/null
echo "$code" > "$name.exit"
exit "$code"
"""


def requests(count: int, folder: Path, dice: random.Random) -> list[JobRequest]:
    (folder / "cards").mkdir(parents=True)
    return [_request(f"job{number}", folder, dice) for number in range(count)]


def _request(name: str, folder: Path, dice: random.Random) -> JobRequest:
    steps: list[str] = []
    for _ in range(dice.randint(1, 4)):
        size = dice.choices([0, 30, 5000, 200_000, 3_000_000], [10, 40, 35, 14, 1])[0]
        steps += [str(size), dice.choices(["0", "0.1", "0.5", "3"], [40, 30, 25, 5])[0]]
    code = dice.choice([0, 0, 0, 1, 7, 200])
    return JobRequest(
        cmd=["sh", "-c", _SCRIPT, "sh", name, str(code), *steps],
        name=name,
        cwd=str(folder),
        env={"CHAOS_STRAY": "yes"} if dice.random() < 0.1 else {},
        gpus=dice.choice([None, 1]),
    )
