"""Joins the user's terminal to one in a job: raw keys, resizing, detaching, reconnecting."""

import asyncio
import os
import signal
import termios
import tty
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

from gpudeck.client.tunnel import Tunnel, open_tunnel
from gpudeck.connection import Connection
from gpudeck.errors import Unreachable
from gpudeck.models.tunnel import KEEPALIVE_S, Exit, Frame
from gpudeck_cli.streams import Stream, write_all

DETACH_KEYS = "Ctrl+] then d"

_STDIN, _STDOUT, _STDERR = range(3)
_ESCAPE = 0x1D  # Ctrl+]
_CTRL_C = b"\x03"
_DEFAULT_SIZE = (24, 80)
_SILENCE_S = 5 * KEEPALIVE_S
_RETRY_S = 0.5
# What a full-screen program may have left on: colours, a hidden cursor, cursor keys, the keypad,
# the mouse, focus reports and bracketed paste.
_RESET_MODES = (
    b"\x1b[0m\x1b[?25h\x1b[?1l\x1b>\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?1004l"
    b"\x1b[?2004l"
)
# Leaving this screen also moves the cursor, so that is done only if a program has entered it.
_ENTER_ALTERNATE_SCREEN, _LEAVE_ALTERNATE_SCREEN = b"\x1b[?1049h", b"\x1b[?1049l"


class DetachKeys:
    """Finds the keys that detach in what is typed. Ctrl+] twice stands for one Ctrl+]."""

    def __init__(self) -> None:
        self._is_escaped = False
        self.pressed = False

    def filter(self, typed: bytes) -> bytes:
        """Return what is meant for the job."""
        if not self._is_escaped and _ESCAPE not in typed:
            return typed
        kept = bytearray()
        for byte in typed:
            was_escaped = self._is_escaped
            self._is_escaped = byte == _ESCAPE and not was_escaped
            if was_escaped and byte in b"dD\x04":
                self.pressed = True
                break
            if was_escaped and byte != _ESCAPE:
                kept.append(_ESCAPE)
            if not self._is_escaped:
                kept.append(byte)
        return bytes(kept)


def terminal_env() -> dict[str, str]:
    """Return the variables that describe this terminal to programs on another host.

    A host seldom knows the name of a newer terminal, and all of those can do what xterm does.
    """
    name = os.environ.get("TERM", "")
    is_common = name.startswith(("screen", "vt", "linux", "dumb")) or name == "xterm"
    env = {"TERM": name if is_common else "xterm-256color"}
    if os.environ.get("COLORTERM"):
        env["COLORTERM"] = os.environ["COLORTERM"]
    return env


def terminal_size() -> tuple[int, int]:
    """Return the terminal's rows and columns."""
    columns, rows = os.get_terminal_size(_STDOUT)
    return (rows, columns) if rows and columns else _DEFAULT_SIZE


class Console:
    """The user's terminal, connected to one tunnel after another."""

    def __init__(self) -> None:
        # Keys are dropped during an outage, since they could do harm minutes later.
        self._is_offline = False
        self._keys = DetachKeys()
        self._typed: asyncio.Queue[bytes] = asyncio.Queue()
        self._resized = asyncio.Event()
        self._on_alternate_screen = False
        self._at_line_start = True
        self.offset: int | None = None
        """How much of the output of the job's terminal has been shown."""

    async def attach(self, connection: Connection, job_id: int, rank: int = 0) -> Exit | None:
        """Use a job's own terminal, through outages, until the job ends. None means detached."""
        async with self._in_use():
            while True:
                try:
                    fields = {"rank": rank, "size": terminal_size(), "offset": self.offset}
                    async with open_tunnel(connection, job_id, kind="attach", **fields) as tunnel:
                        if self._is_offline:
                            self._notice("connected again")
                        self._is_offline = False
                        return await self._use(tunnel, _SILENCE_S)
                except Unreachable as outage:
                    if not self._is_offline:
                        self._notice(
                            f"{outage} The job keeps running; reconnecting (Ctrl+C gives up)"
                        )
                    self._is_offline = True
                    self._typed = asyncio.Queue()
                await asyncio.sleep(_RETRY_S)
        return None

    async def run(
        self, connection: Connection, job_id: int, cmd: Sequence[str], rank: int = 0
    ) -> Exit | None:
        """Run a command in a job on a new terminal. Return None if the user hung up."""
        fields = {"cmd": list(cmd), "rank": rank, "size": terminal_size(), "env": terminal_env()}
        async with open_tunnel(connection, job_id, kind="exec", **fields) as tunnel, self._in_use():
            return await self._use(tunnel, None)
        return None

    @asynccontextmanager
    async def _in_use(self) -> AsyncIterator[None]:
        """Take over the keyboard. Leaving by a key or a signal ends the block without an error."""
        loop = asyncio.get_running_loop()
        with self._raw_mode(), suppress(TimeoutError):
            async with asyncio.timeout(None) as block:

                def leave(*_: object) -> None:
                    if not block.expired():
                        block.reschedule(0)

                loop.add_signal_handler(signal.SIGWINCH, self._resized.set)
                for number in (signal.SIGTERM, signal.SIGHUP):
                    loop.add_signal_handler(number, leave)
                reading = asyncio.create_task(self._read_keys())
                reading.add_done_callback(leave)
                try:
                    yield
                finally:
                    reading.remove_done_callback(leave)
                    reading.cancel()
                    for number in (signal.SIGWINCH, signal.SIGTERM, signal.SIGHUP):
                        loop.remove_signal_handler(number)

    async def _use(self, tunnel: Tunnel, silence_s: float | None) -> Exit:
        """Show a tunnel's output and forward the user's keys, until the tunnel's command ends."""
        tasks = [asyncio.create_task(each(tunnel)) for each in (self._send_keys, self._send_sizes)]
        try:
            while True:
                kind, payload = await tunnel.receive(silence_s)
                if kind == Frame.EXIT:
                    return Exit.model_validate_json(payload)
                if kind == Frame.DATA:
                    self._show(payload)
                elif kind == Frame.OFFSET:
                    self.offset = int(payload)
        finally:
            for task in tasks:
                task.cancel()

    def _notice(self, text: str) -> None:
        """Show a line of gpudeck's own between the job's output."""
        write_all(_STDERR, f"\r\n[gpudeck: {text}]\r\n".encode())

    def _show(self, output: bytes) -> None:
        write_all(_STDOUT, output)
        self.offset = (self.offset or 0) + len(output)
        self._at_line_start = output.endswith(b"\n") if output else self._at_line_start
        entered = output.rfind(_ENTER_ALTERNATE_SCREEN)
        left = output.rfind(_LEAVE_ALTERNATE_SCREEN)
        if entered != left:
            self._on_alternate_screen = entered > left

    async def _read_keys(self) -> None:
        """Queue what is typed, and return once the user wants to leave or the terminal has gone."""
        with suppress(OSError):
            async for typed in Stream(_STDIN):
                for_job = self._keys.filter(typed)
                if self._keys.pressed or (self._is_offline and _CTRL_C in typed):
                    return
                if not self._is_offline:
                    self._typed.put_nowait(for_job)

    async def _send_keys(self, tunnel: Tunnel) -> None:
        while True:
            await tunnel.send_data(await self._typed.get())

    async def _send_sizes(self, tunnel: Tunnel) -> None:
        while True:
            await self._resized.wait()
            self._resized.clear()
            await tunnel.resize(*terminal_size())

    @contextmanager
    def _raw_mode(self) -> Iterator[None]:
        settings = termios.tcgetattr(_STDIN)
        tty.setraw(_STDIN, termios.TCSADRAIN)
        try:
            yield
        finally:
            screen = _LEAVE_ALTERNATE_SCREEN if self._on_alternate_screen else b""
            with suppress(OSError, termios.error):  # the terminal may have been closed
                line_end = b"" if self._at_line_start else b"\r\n"
                write_all(_STDOUT, screen + _RESET_MODES + line_end)
                termios.tcsetattr(_STDIN, termios.TCSADRAIN, settings)
