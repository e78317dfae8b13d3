"""Messages between parity's own processes, on a socket that nothing else writes to."""

import pickle
import signal
from multiprocessing.connection import Connection
from typing import Any

from parity_stubs.errors import ParityError


class Stopped(ParityError):
    """A process ended, or ran out of time, before its work was done. What it last printed may say why."""


def send(connection: Connection, message: Any) -> None:
    """Under `--python` the other end is another Python, whose default protocol may differ."""
    connection.send_bytes(pickle.dumps(message, protocol=5))


def ending(status: int) -> str:
    """Describe an exit status, which is minus the signal if one ended the process."""
    return f"with status {status}" if status >= 0 else f"by signal {-status} ({signal.strsignal(-status)})"
