"""A job's states, and why an attempt ends."""

from enum import StrEnum


class State(StrEnum):
    """Where a job is in its life. All but queued, assigned and running are final."""

    QUEUED = "queued"
    ASSIGNED = "assigned"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    PREEMPTED = "preempted"
    ORPHANED = "orphaned"
    SCHEDULING_TIMEOUT = "scheduling_timeout"

    @property
    def is_final(self) -> bool:
        return self not in LIVE_STATES


LIVE_STATES = frozenset({State.QUEUED, State.ASSIGNED, State.RUNNING})
FINAL_STATES = tuple(state for state in State if state.is_final)
UNSUCCESSFUL_STATES = tuple(state for state in FINAL_STATES if state is not State.COMPLETED)


class Ending(StrEnum):
    """The values of `termination_reason`, which travels as text so that more can be added."""

    EXIT_CODE = "exit_code"
    SIGNAL = "signal"
    WALL_TIMEOUT = "wall_timeout"
    IDLE_TIMEOUT = "idle_timeout"
    NAN_LOSS = "nan_loss"
    OUT_OF_MEMORY = "out_of_memory"
    CUDA_OUT_OF_MEMORY = "cuda_out_of_memory"
    FAULTY_GPU = "faulty_gpu"
    PROGRAM_MISSING = "program_missing"
    FOLDER_MISSING = "folder_missing"
    ACCOUNT_MISSING = "account_missing"
    START_FAILED = "start_failed"
    CANCELLED = "cancelled"
    PREEMPTED = "preempted"
    REQUEUED = "requeued"
    IDLE_GPUS = "idle_gpus"
    SUPERSEDED = "superseded"
    DEPENDENCY_FAILED = "dependency_failed"
    SCHEDULING_TIMEOUT = "scheduling_timeout"
    HOST_REBOOTED = "host_rebooted"
    SUPERVISOR_KILLED = "supervisor_killed"
    ATTEMPT_LOST = "attempt_lost"
    WORKER_GIVEN_UP = "worker_given_up"
    PEER_LOST = "peer_lost"
    PEER_ENDED = "peer_ended"
    ADOPTED_ENDED = "adopted_process_ended"


def wait_code(state: State, exit_code: int | None) -> int:
    """Return the exit code for `gpudeck wait`: 0 exactly when the job completed."""
    return 0 if state is State.COMPLETED else exit_code or 1
