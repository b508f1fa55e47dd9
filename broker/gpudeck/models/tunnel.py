"""The tunnel protocol: a two-way stream between a client and a running job, through the broker.

    client --WebSocket--> broker <--WebSocket-- agent <--Unix socket-- supervisor

1. The client opens /jobs/{id}/tunnel, and sends a REQUEST.
2. The broker checks it and orders the job's agent to open /agent/v1/tunnel/{id}.
3. From then on the broker and the agent pass messages on unread, the REQUEST first. The supervisor
   answers READY or ERROR.
4. The client closes the tunnel once it has EXIT or ERROR. No other party closes a sound tunnel, so
   the last bytes are never lost in a buffer.

Each binary message is one frame: a `Frame` byte, then its payload. The broker refuses or ends a
tunnel with a text message, a `Refusal`. It also sends both sides an empty message every few
seconds, which shows who has gone. Pings would not do, since a slow reader delays the answer.
"""

from enum import IntEnum
from typing import Annotated, Literal

from pydantic import Field

from gpudeck import limits
from gpudeck.models.base import Message, StrictModel

TunnelKind = Literal["attach", "exec", "forward", "ssh", "stack"]
Cells = Annotated[int, Field(ge=0, le=65535)]

KEEPALIVE_S = 2
CHUNK_BYTES = 256 * limits.KIB
# A request may hold a command and an environment of the largest size.
MESSAGE_BYTES = 4 * limits.MIB


class Frame(IntEnum):
    """What a frame's payload is. The supervisor has its own copy of these values."""

    REQUEST = 1  # a TunnelRequest
    READY = 2  # a Ready
    DATA = 3  # bytes of input or output
    STDERR = 4  # bytes of a command's standard error
    EOF = 5  # no more DATA in this direction
    RESIZE = 6  # the terminal's rows and columns, as two big-endian 16-bit numbers
    SIGNAL = 7  # a name without SIG, for the command
    EXIT = 8  # an Exit
    ERROR = 9  # a sentence
    OFFSET = 10  # in decimal, how much the job's terminal had printed before the next DATA


class TunnelRequest(StrictModel):
    """What a client wants of a running job."""

    kind: TunnelKind
    rank: int = Field(0, ge=0, description="The host of a multi-node job, counted from 0.")
    cmd: list[str] = Field([], description="For exec: the command. If empty, the job's shell.")
    env: dict[str, str] = Field({}, description="For exec: added to the job's environment.")
    cwd: str | None = Field(
        None, description="For exec: the folder to run in. Default: the job's folder."
    )
    size: tuple[Cells, Cells] | None = Field(
        None, description="Rows and columns. With these, exec gives the command a terminal."
    )
    offset: int | None = Field(
        None,
        ge=0,
        description="For attach: resume from this byte, without replaying recent output.",
    )
    port: int | None = Field(
        None,
        ge=1,
        le=65535,
        description="For forward: the port. Without one, access is only checked.",
    )
    public_key: str | None = Field(
        None,
        pattern=r"^[a-z0-9@.-]{1,64} [A-Za-z0-9+/=]{1,4096}$",
        description=(
            "For ssh: the client's public key. Without one, no server starts and the answer only "
            "names the account."
        ),
    )


class Ready(Message):
    """The supervisor's acceptance of a request."""

    account: str | None = Field(None, description="For ssh: the login name that the job runs as.")


class Exit(Message):
    """The end of a command, a connection or a terminal."""

    code: int = Field(description="The exit code; 128+N after signal N.")
    job_ended: bool = False


class Refusal(Message):
    """Why the broker refuses or ends a tunnel, with the HTTP status that means the same."""

    detail: str
    status: int


class OpenTunnel(Message):
    """Asks an agent to connect a running attempt to a client that waits at the broker."""

    id: str = Field(pattern=r"^[0-9a-f]{1,32}$")
    key: str
    attach: bool = Field(
        description="Connect to the job's own terminal, which its supervisor serves."
    )
