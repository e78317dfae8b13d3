"""Runs the worker: a fresh interpreter in a session of its own, with closed stdin, one thread and a time limit."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import parity_harness
import parity_stubs
from parity_cli.outputs import write_log
from parity_cli.progress import Progress, progress
from parity_cli.reports.safe_text import redact
from parity_harness.channel import Channel, Stopped, ending
from parity_stubs.errors import ParityError

if TYPE_CHECKING:
    from parity_harness.request import Request

DEFAULT_SECONDS = 300.0
_LOG_BLOCK, _LOG_BLOCKS, _LOG_LINES_SHOWN = 4096, 256, 5
_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    # glibc would hand each long case's memory back to the system, and fault it in again for the next operation.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "PYTHONHASHSEED": "0",
    "PYTHONIOENCODING": "utf-8:backslashreplace",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
}
# Our two packages are given by path, so that another environment sees them and not the site-packages around them.
_BOOTSTRAP = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
if sys.version_info < (3, 11):
    sys.exit("parity needs Python 3.11 or later, and this is " + sys.version.split()[0])
from importlib.util import module_from_spec, spec_from_file_location
for name, file in zip(("parity_stubs", "parity_harness"), sys.argv[1:3]):
    spec = spec_from_file_location(name, file)
    sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
from parity_harness.worker import main
main(int(sys.argv[3]), int(sys.argv[4]))
"""


class Worker:
    """Starts as it is made, so that torch is imported while the command prepares the request."""

    def __init__(self, python: str | None, show: Progress) -> None:
        if not hasattr(os, "fork"):
            raise ParityError("The worker needs Linux or macOS. On Windows, run parity under WSL.")
        executable = shutil.which(os.path.expanduser(python)) if python else sys.executable
        if executable is None:
            raise ParityError(f"--python {python} is not a program. Give an interpreter, such as .venv/bin/python.")
        ours, theirs = socket.socketpair()
        lifeline, self._held = os.pipe()
        descriptors = (theirs.detach(), lifeline)
        try:
            self._process = subprocess.Popen(
                [executable, "-c", _BOOTSTRAP, parity_stubs.__file__, parity_harness.__file__, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,
            )
        except OSError as error:
            raise ParityError(f"Cannot start {executable}: {error.strerror}.") from None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._channel, self.show = Channel(ours), show
        self._log: deque[bytes] = deque(maxlen=_LOG_BLOCKS)
        self._drain = threading.Thread(target=self._keep_log, daemon=True)
        self._drain.start()

    def ask(self, request: Request, seconds: float, what: str = "") -> Any:
        """Return the complete result of a request. Anything less is an error."""
        from parity_harness.result import Progress as Update

        deadline = time.monotonic() + seconds
        try:
            self._channel.socket.settimeout(seconds)
            with suppress(ConnectionError):
                self._channel.send(request)
            while True:
                self._channel.socket.settimeout(max(deadline - time.monotonic(), 1e-6))
                answer = self._channel.receive()
                if time.monotonic() > deadline:
                    raise TimeoutError
                if not isinstance(answer, Update):
                    break
                self.show(what or answer.what, *((0, 0) if what else (answer.done, answer.total)))
        except TimeoutError:
            answer = Stopped(f"No result after {seconds:g} s. Look for a blocking call, or raise --timeout.")
        except EOFError:
            self.close()
            answer = Stopped(f"The worker's process ended {ending(self._process.returncode)} before the work was done.")
        if isinstance(answer, Stopped):
            self.close()
            raise Stopped(f"{answer}{self._last_words()}")
        if isinstance(answer, ParityError):
            raise answer
        return answer

    @property
    def log(self) -> str:
        """Return the end of what both sides printed."""
        return redact(b"".join(list(self._log)).decode(errors="replace"))

    @property
    def is_closed(self) -> bool:
        return self._process.returncode is not None

    def close(self) -> None:
        if not self.is_closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._drain.join(1.0)
            self._channel.close()
            os.close(self._held)

    def _keep_log(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            while block := os.read(output.fileno(), _LOG_BLOCK):
                self._log.append(block)

    def _last_words(self) -> str:
        lines = [line[:200] for line in self.log.splitlines() if line.strip()]
        shown = lines if os.environ.get("PARITY_DEBUG") else lines[-_LOG_LINES_SHOWN:]
        shown = [line for line in shown if not line.startswith("Traceback")]
        return "".join(["\nThe last output was:", *(f"\n  | {line}" for line in shown)]) if shown else ""


@contextmanager
def start_worker(python: str | None, log: str | None = None) -> Iterator[Worker]:
    with progress() as show:
        worker = Worker(python, show)
        try:
            yield worker
        finally:
            worker.close()
            if log:
                write_log(log, worker.log)
