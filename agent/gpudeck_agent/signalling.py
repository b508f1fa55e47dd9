"""Carries out the broker's orders to send a signal to a running job."""

import time
from contextlib import closing, suppress
from urllib.parse import quote

from gpudeck.models.agent import SendSignal
from gpudeck_agent.attempt import Attempt
from gpudeck_agent.executors.adopted import process_tree
from gpudeck_agent.supervisor import control
from gpudeck_agent.supervisor.journal import Journal
from gpudeck_agent.supervisor.targets import signal_job

_ANSWER_TIMEOUT_S = 10
_POLL_S = 0.01
_ENDED = "The job has ended."


def send_signal(order: SendSignal, attempt: Attempt | None) -> str | None:
    """Send the signal and wait for the outcome. Return why it was not sent, if it was not.

    The outcome is kept in the attempt's folder. An order that comes again, even after a restart
    of the agent, gets the same answer and sends nothing.
    """
    if not attempt:
        return "The job is not on this worker."
    request_id = quote(order.id, safe="")
    try:
        if request_id in (results := attempt.folder.status().signal_results or {}):
            return results[request_id]
        return _refusal(attempt) or _send(attempt, request_id, order.signal)
    except OSError as error:
        return f"The worker cannot use the job's record on its disk: {error.strerror}."


def _refusal(attempt: Attempt) -> str | None:
    if attempt.status.ended_at is not None:
        return _ENDED
    if not attempt.is_running:
        return "The job has not started yet."
    if control.SIGNAL not in attempt.accepts:
        return "The job was started by an older gpudeck, whose supervisor cannot send signals."
    return None


def _send(attempt: Attempt, request_id: str, name: str) -> str | None:
    folder = attempt.folder.path
    if attempt.assignment.adopt_pid:
        error = signal_job(process_tree(attempt.status)(), name)
        with suppress(OSError), closing(Journal(folder)) as journal:
            journal.add(signal_results={request_id: error})
        return error
    control.request_signal(folder, request_id, name)
    attempt.wake_supervisor()
    deadline = time.monotonic() + _ANSWER_TIMEOUT_S
    while True:
        status = attempt.status  # which the loop keeps up to date
        if request_id in (results := status.signal_results or {}):
            return results[request_id]
        has_ended = status.ended_at is not None
        if has_ended or time.monotonic() > deadline:
            control.withdraw_signal(folder, request_id)
            return _ENDED if has_ended else "The job's supervisor did not answer."
        time.sleep(_POLL_S)
