"""Every option of a request as people type it. A new option needs one row here."""

from dataclasses import dataclass

from gpudeck.submitting import kinds
from gpudeck.submitting.kinds import DURATION, SWITCH, WHOLE, Kind, text


@dataclass(frozen=True)
class Option:
    field: str
    """Its place in a request, such as `gpus` or `requires.needs`."""
    flag: str
    label: str
    help: str
    kind: Kind
    group: str
    off_flag: str | None = None

    @property
    def is_switch(self) -> bool:
        return self.kind is SWITCH

    @property
    def name(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_")


# fmt: off
_GROUPS: dict[str, list[tuple[str, str, str, Kind, str]]] = {
    "Resources": [
        ("gpus", "--gpus", "GPUs", WHOLE, "Whole cards, all on one host."),
        ("vram_gb", "--vram", "VRAM", kinds.VRAM,
         "A share of one card, like 16G; with GPUs, each card's least size. "
         "'auto' goes by earlier runs."),
        ("exclusive", "--exclusive/--shared", "Exclusive", SWITCH,
         "Keep other jobs off its cards, or let them on."),
        ("cpus", "--cpus", "CPUs", kinds.NUMBER, "Cores to reserve; 1 unless given."),
        ("ram_gb", "--ram", "RAM", kinds.SIZE, "Host memory to reserve, like 32G."),
    ],
    "Placement": [
        ("host_pin", "--host", "Host", text("HOST"), "The one host that may run it."),
        ("requires.needs", "--tag", "Tags", kinds.TAGS, "Tags that the host must have."),
        ("requires.arch", "--arch", "Arch", text("ARCH"), "The host's processor, like x86_64."),
        ("requires.os", "--os", "OS", text("OS"), "The host's operating system, like linux."),
        ("spill_after_s", "--spill-after", "Spill after", DURATION,
         "Let it go to Slurm if it would wait longer than this here."),
        ("force", "--force", "Force", SWITCH, "Queue it though no known worker can run it."),
    ],
    "Labels": [
        ("name", "--name", "Name", text("NAME"), "Shown in place of the command."),
        ("project", "--project", "Project", text("NAME"),
         "The project that it counts towards and takes defaults from."),
        ("profile", "--profile", "Profile", text("NAME"), "Settings named in the broker's config."),
    ],
    "Order": [
        ("priority_delta", "--priority", "Priority", WHOLE,
         "Added to the project's priority; higher runs first."),
        ("hold", "--hold/--no-hold", "Hold", SWITCH, "Keep it queued until it is released."),
        ("not_before", "--not-before", "Not before", kinds.MOMENT,
         "The earliest start, like 2h, 18:00 or 2031-05-01T18:00."),
        ("depends_on", "--depends-on", "Depends on", kinds.JOBS,
         "Start once these have completed: 7, 3-9 or A42."),
        ("depends_on_any_exit", "--any-exit/--no-any-exit", "Any exit", SWITCH,
         "Start once they have ended, however they ended."),
        ("preemptible", "--preemptible/--no-preemptible", "Preemptible", SWITCH,
         "A job of higher priority may stop it."),
        ("requeue", "--requeue/--no-requeue", "Requeue", SWITCH,
         "Queue it again after preemption; on unless turned off."),
    ],
    "Array": [
        ("count", "--count", "Count", WHOLE, "This many jobs, with {i} replaced by 0, 1, 2..."),
        ("sweep", "--sweep", "Sweep", kinds.SWEEP,
         "A job for each value, with {KEY} replaced by it: lr=0.1,0.01."),
        ("sweep_mode", "--sweep-mode", "Sweep mode", text("MODE"),
         "'product' runs every combination; 'zip' pairs the values in order."),
        ("max_parallel", "--max-parallel", "Max parallel", WHOLE, "The most that run at once."),
        ("max_failures", "--max-failures", "Max failures", WHOLE,
         "Hold the rest once this many have failed."),
    ],
    "Limits": [
        ("max_wall_s", "--max-wall", "Max wall", DURATION, "Stop it after this long, like 1h30m."),
        ("warn_signal", "--warn-signal", "Warn signal", kinds.WARNING,
         "A signal to send before the time limit: USR1, or USR1@90 for 90 seconds before."),
        ("warn_before_s", "--warn-before", "Warn before", DURATION,
         "How long before the time limit that signal is sent; 60s unless given."),
        ("idle_timeout_s", "--idle-timeout", "Idle timeout", DURATION,
         "Stop it after this long without output."),
        ("scheduling_timeout_s", "--scheduling-timeout", "Max wait", DURATION,
         "Give up if it has not started after this long."),
        ("checkpoint_grace_s", "--grace", "Grace", DURATION,
         "From SIGTERM to SIGKILL in any stop; 30s unless given."),
    ],
    "Retries": [
        ("max_retries", "--retries", "Retries", WHOLE, "How often to try again after a failure."),
        ("max_timeout_retries", "--timeout-retries", "Wall retries", WHOLE,
         "How often to queue the job again, with its checkpoint, after a stop at its time limit."),
        ("retry_delay_s", "--retry-delay", "Retry delay", DURATION, "The pause before a retry."),
        ("retry_on_oom", "--retry-on-oom/--no-retry-on-oom", "Retry on OOM", SWITCH,
         "After CUDA runs out of memory, try again with more VRAM."),
        ("requires.idempotent", "--idempotent/--no-idempotent", "Idempotent", SWITCH,
         "Safe to run again elsewhere if its worker is given up."),
        ("success_codes", "--success-codes", "Success codes", kinds.CODES,
         "Exit codes that count as success; 0 unless given."),
        ("retry_codes", "--retry-codes", "Retry codes", kinds.CODES,
         "Retry only after these exit codes."),
        ("fail_codes", "--fail-codes", "Fail codes", kinds.CODES,
         "Never retry after these exit codes."),
    ],
    "Container and streams": [
        ("image", "--image", "Image", text("IMAGE"), "Run it in this container image."),
        ("stdin", "--stdin-file", "Stdin", text("PATH"), "A file on the worker to read as input."),
        ("stdout", "--stdout", "Stdout", text("PATH"), "A file on the worker for its output."),
        ("stderr", "--stderr", "Stderr", text("PATH"), "A file on the worker for its errors."),
    ],
}
# fmt: on

OPTIONS = tuple(
    Option(
        field, flags.partition("/")[0], label, help, kind, group, flags.partition("/")[2] or None
    )
    for group, rows in _GROUPS.items()
    for field, flags, label, kind, help in rows
)
