"""A loopback relay that can be cut: what is sent then vanishes, and neither end is told."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Wire:
    def __init__(self, url):
        self._port = urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._dead, self._is_cut = [], set(), False
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._is_cut = True
        self._dead.update(self._sockets)

    def mend(self, reset=True):
        """Without `reset` the old connections stay silent for ever, as behind a NAT."""
        self._is_cut = False
        for end in list(self._dead) if reset else ():
            _hang_up(end)

    def close(self):
        for end in (self._listener, *self._sockets):
            _hang_up(end)
            end.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                self._sockets.append(near)
                if self._is_cut:
                    self._dead.add(near)
                    continue
                far = socket.create_connection(("127.0.0.1", self._port))
                self._sockets.append(far)
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                if source not in self._dead:
                    target.sendall(data)
        if source not in self._dead:
            _hang_up(target)


def _hang_up(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
