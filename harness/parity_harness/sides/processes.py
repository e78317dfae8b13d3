"""The command's end of a side's processes: starting them, asking them, and ending them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any

from parity_harness.model.function import Function
from parity_harness.model.request import Runtime, sentence_start
from parity_harness.sides.base import Worker
from parity_harness.sides.channel import ask_for_fork, ask_to_end, ending, send
from parity_stubs.errors import ParityError


class Process:
    """`who` is what errors call it. One answer may take `patience` seconds, and then TimeoutError is raised."""

    def __init__(
        self, worker: Worker, connection: Connection, end: Callable[[], int], who: str, patience: float | None
    ) -> None:
        self.connection = connection
        self._worker = worker
        self._end = cache(end)
        self._who = who
        self._patience = patience
        self._open_question: Callable[[], Any] = lambda: None

    def start(self, method: str, *args: Any) -> Callable[[], Any]:
        """Call a method of `sides.server.Server`. Calling the result waits for the answer."""
        self._open_question()  # only one may be open at a time, or both ends could wait to send
        with suppress(ConnectionError):  # it has died, which the answer reports
            send(self.connection, (method, args))
        self._open_question = cache(self._answer)
        return self._open_question

    def receive(self) -> Any:
        if self._patience is not None and not self.connection.poll(self._patience):
            raise TimeoutError
        try:
            return self._worker.receive(self.connection)
        except EOFError:
            message = f"{sentence_start(self._who)}'s process ended {ending(self.stop())} before the check was done."
            raise self._worker.stopped(message) from None

    def stop(self) -> int:
        """Return the exit status, or minus the signal that ended it."""
        status = self._end()
        self.connection.close()
        return status

    def _answer(self) -> Any:
        answer, files = self.receive()
        self._worker.note_files(files)
        if isinstance(answer, ParityError):
            raise answer
        return answer


class Launcher:
    """Gives processes in which a function has been loaded, and never called. Loading starts as it is made.

    A project may take seconds to import. So the process that loaded it is kept, and forks the others. One that has
    threads or a GPU cannot fork, and then each is loaded anew.
    """

    def __init__(self, worker: Worker, function: Function, runtime: Runtime, who: str, patience: float | None) -> None:
        self._worker = worker
        self._request = function, runtime, who
        self._process = partial(Process, worker, who=who, patience=patience)
        self._loading: tuple[Process, Callable[[], bool]] | None = self._load()

    def take(self) -> Process:
        self._loading = self._loading or self._load()
        loaded, can_fork = self._loading
        if not can_fork():
            self._loading = None
            return loaded
        connection = ask_for_fork(loaded.connection)
        return self._process(connection, partial(ask_to_end, loaded.connection, loaded.receive()))

    def close(self) -> None:
        if self._loading:
            self._loading[0].stop()

    def _load(self) -> tuple[Process, Callable[[], bool]]:
        pid, connection = self._worker.start()
        process = self._process(connection, partial(self._worker.stop, pid))
        return process, process.start("load", *self._request)
