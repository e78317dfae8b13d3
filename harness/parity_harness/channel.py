"""Messages between parity's own processes, on a socket that nothing else writes to."""

import pickle
import signal
import socket
import struct
from typing import Any

from parity_stubs.errors import ParityError

_HEADER = struct.Struct("!Q")


class Stopped(ParityError):
    """A process ended before its work was done. What it last printed may say why."""


def ending(status: int) -> str:
    """Describe an exit status, which is minus the signal if one ended the process."""
    return f"with status {status}" if status >= 0 else f"by signal {-status} ({signal.strsignal(-status)})"


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, protocol=4)
        self.socket.sendall(_HEADER.pack(len(data)))
        self.socket.sendall(data)

    def receive(self) -> Any:
        """Return the next message. Raise EOFError if the other end is gone before all of it has come."""
        (size,) = _HEADER.unpack(self._exactly(_HEADER.size))
        return pickle.loads(self._exactly(size))

    def close(self) -> None:
        self.socket.close()

    def _exactly(self, size: int) -> bytearray:
        data = bytearray(size)
        view = memoryview(data)
        while view:
            try:
                count = self.socket.recv_into(view)
            except ConnectionError:
                count = 0
            if not count:
                raise EOFError
            view = view[count:]
        return data
