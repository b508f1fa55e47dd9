"""The pseudo-terminal of a job with `tty`, and the clients that are attached to it.

The supervisor holds the terminal, so the job notices nothing when a client, the broker or the agent
goes away. The job never waits for a client either: one that falls behind by more than the history
skips ahead, as it would to attach afresh.
"""

import fcntl
import json
import os
import re
import signal
import socket
import struct
import termios
import time
from collections.abc import Collection
from contextlib import suppress

from gpudeck_agent.supervisor import frames

_FIRST_SIZE = (24, 80)
_HISTORY_BYTES = 2**20
_REPLAY_BYTES = 2**16
_EXIT_TIMEOUT_S = 1

_SETS_MODES = re.compile(rb"\x1b\[\?([0-9;]{1,40})([hl])")
# Cursor keys, cursor, mouse, focus, alternate screen and bracketed paste.
_REPLAYED_MODES = frozenset(b"1 25 47 1000 1002 1003 1004 1006 1047 1049 2004".split())
# A terminal answers these, and in a replay its answer would be typed into the job. The same goes
# for the colours and the clipboard, which must not be set again either.
_QUESTIONS = re.compile(
    rb"\x1b\[[>=?]?[0-9;]*(?:[cn]|\$p)|\x1b\[(?:\?u|>0?q|1[4-9]t)"
    rb"|\x1b(?:\](?:4|1[0-9]|52);|P[+$]q)[^\x07\x1b]*(?:\x07|\x1b\\)"
)


def open_terminal(size: Collection[int]) -> tuple[int, int]:
    """Return the controlling side of a new pseudo-terminal, and the side for its programs."""
    master, slave = os.openpty()
    os.set_blocking(master, False)
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
    return master, slave


def resize(master: int, payload: bytes) -> None:
    """Apply a RESIZE frame. The kernel tells the terminal's foreground programs."""
    with suppress(OSError, struct.error):
        size = struct.pack("4H", *struct.unpack("!HH", payload), 0, 0)
        fcntl.ioctl(master, termios.TIOCSWINSZ, size)


class _Client:
    """One attached client."""

    def __init__(self, channel: socket.socket) -> None:
        channel.setblocking(False)
        self.channel = channel
        self.incoming = frames.FrameReader()
        self.unsent = b""
        # How much of the terminal's output the client has been given; None before its request.
        self.offset: int | None = None


class Terminal:
    """A job's terminal. The monitor's loop calls `serve` when one of `watched` is ready."""

    def __init__(self) -> None:
        self.master, self.slave = open_terminal(_FIRST_SIZE)
        self._clients: list[_Client] = []
        self._typed = bytearray()
        self._history = bytearray()
        self._printed = 0
        # The modes that the output before the history has left set or reset.
        self._earlier_modes: dict[bytes, bytes] = {}

    def attach(self, channel: socket.socket) -> None:
        self._clients.append(_Client(channel))

    def show(self, output: bytes) -> None:
        """Add the job's output to the history, from which each client is sent its part."""
        self._history += output
        self._printed += len(output)
        if len(self._history) > _HISTORY_BYTES + _REPLAY_BYTES:
            self._earlier_modes = self._modes_before(_REPLAY_BYTES)
            del self._history[:_REPLAY_BYTES]

    def watched(self) -> tuple[list[int], list[int]]:
        """Return the descriptors to watch for reading, and the ones to watch for writing."""
        has_room = len(self._typed) < frames.CHUNK_BYTES
        readers = [client.channel.fileno() for client in self._clients if has_room]
        writers = [client.channel.fileno() for client in self._clients if self._is_behind(client)]
        return readers, [*writers, self.master] if self._typed else writers

    def serve(self, readable: Collection[int]) -> None:
        """Move what can be moved without waiting, in both directions."""
        for client in list(self._clients):
            try:
                if client.channel.fileno() in readable:
                    self._receive(client)
                self._send(client)
            except BlockingIOError:
                continue
            except OSError:
                self._clients.remove(client)
                client.channel.close()
        try:
            if self._typed:
                del self._typed[: os.write(self.master, self._typed)]
        except BlockingIOError:
            return
        except OSError:
            self._typed.clear()

    def send_exit(self, exit_code: int) -> None:
        """Send the last output and the job's exit code to each client that reads promptly."""
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        for client in self._clients:
            with client.channel, suppress(OSError):
                client.channel.settimeout(max(0.01, deadline - time.monotonic()))
                if client.offset is None:
                    self._receive(client)
                while self._is_behind(client) and time.monotonic() < deadline:
                    self._send(client)
                end = frames.encode_json(frames.EXIT, code=exit_code, job_ended=True)
                client.channel.sendall(client.unsent + end)

    def _is_behind(self, client: _Client) -> bool:
        return bool(client.unsent) or client.offset not in (None, self._printed)

    def _receive(self, client: _Client) -> None:
        data = client.channel.recv(frames.CHUNK_BYTES)
        if not data:
            raise ConnectionError
        client.incoming.add(data)
        for frame in client.incoming:
            if frame[0] == frames.DATA:
                self._typed += frame[1:]
            elif frame[0] == frames.RESIZE:
                resize(self.master, frame[1:])
            elif frame[0] == frames.REQUEST and client.offset is None:
                self._greet(client, frame[1:])

    def _greet(self, client: _Client, payload: bytes) -> None:
        """Answer a client's request, which the broker has checked."""
        request = json.loads(payload)
        client.offset = request.get("offset", -1)
        client.unsent = frames.encode_json(frames.READY)
        if request.get("size"):
            resize(self.master, struct.pack("!HH", *request["size"]))
        if client.offset == -1:
            self._ask_for_redraw()

    def _ask_for_redraw(self) -> None:
        """Make a full-screen program redraw, as after a change of size."""
        with suppress(OSError):
            group = os.tcgetpgrp(self.master)
            if group > 0:
                os.killpg(group, signal.SIGWINCH)

    def _send(self, client: _Client) -> None:
        if not client.unsent and client.offset is not None and client.offset != self._printed:
            start = len(self._history) - (self._printed - client.offset)
            if client.offset >= 0 and 0 <= start < len(self._history):
                output = bytes(self._history[start : start + frames.CHUNK_BYTES])
                client.unsent = frames.encode(frames.DATA, output)
                client.offset += len(output)
            else:
                client.unsent = frames.encode(frames.DATA, self._recent_screen())
                client.unsent += frames.encode(frames.OFFSET, b"%d" % self._printed)
                client.offset = self._printed
        if client.unsent:
            client.unsent = client.unsent[client.channel.send(client.unsent) :]

    def _recent_screen(self) -> bytes:
        """Return the last output from the start of a line, after the modes that were then set."""
        start = max(0, len(self._history) - _REPLAY_BYTES)
        if start:
            start = max(start, self._history.find(b"\n", start, start + _REPLAY_BYTES // 2) + 1)
        modes = b"".join(b"\x1b[?%s%s" % pair for pair in self._modes_before(start).items())
        return modes + _QUESTIONS.sub(b"", self._history[start:])

    def _modes_before(self, end: int) -> dict[bytes, bytes]:
        """Return how the output up to a place in the history has left each mode: h or l."""
        modes = dict(self._earlier_modes)
        for numbers, state in _SETS_MODES.findall(bytes(self._history[:end])):
            modes |= dict.fromkeys(_REPLAYED_MODES.intersection(numbers.split(b";")), state)
        return modes
