"""A reader's place in a job's log, kept through reconnects and from one attempt to the next."""

from dataclasses import dataclass

from gpudeck.client import calls
from gpudeck.client.call import Call
from gpudeck.wire.job import LogChunk

# Short, so that a frozen broker or a dead link is noticed soon.
POLL_S = 10.0


@dataclass
class LogCursor:
    job_id: int
    attempt: int | None
    offset: int
    done: bool = False

    def next_call(self) -> Call[LogChunk]:
        return calls.read_log(self.job_id, attempt=self.attempt, offset=self.offset, wait_s=POLL_S)

    def advance(self, chunk: LogChunk) -> bytes:
        self.attempt, self.offset = chunk.attempt, chunk.offset + len(chunk.data)
        if chunk.complete and (self.offset >= chunk.size or not chunk.data):
            if chunk.attempt < chunk.latest_attempt:
                self.attempt, self.offset = chunk.attempt + 1, 0
            else:
                self.done = chunk.state.is_final
        return chunk.data
