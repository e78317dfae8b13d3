"""The worker's handle on the candidate, which runs in a process of its own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, Self

from parity_harness.case import Case, Observation
from parity_harness.channel import Stopped, ending
from parity_harness.decision import Site, Trace
from parity_harness.sides.nursery import Nursery
from parity_harness.sides.server import Load, Loaded
from parity_stubs.errors import ParityError


class Candidate:
    """Loads as it is made. `patience` is how long one answer may take, in seconds, before TimeoutError."""

    def __init__(self, nursery: Nursery, load: Load, patience: float | None = None) -> None:
        self.nursery, self.load = nursery, load
        self._pid, self._channel = nursery.start()
        self._channel.socket.settimeout(patience)
        self._status: int | None = None
        self._send("load", load)
        self._pending: Callable[[], Any] = lambda: self.loaded

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    @cached_property
    def loaded(self) -> Loaded:
        loaded: Loaded = self._receive()
        return loaded

    def fresh(self) -> Candidate:
        return Candidate(self.nursery, self.load)

    def start_observing(
        self, calls: Sequence[tuple[Case, str]], disabled: Collection[Site] = ()
    ) -> Callable[[], list[Observation]]:
        """Set the candidate to work, so that the reference can run meanwhile. Call the result to collect."""
        self._finish()
        self._send("observe", calls, disabled)
        self._pending = cache(self._receive)
        return self._pending

    def observe(self, case: Case, transform: str = "", disabled: Collection[Site] = ()) -> Observation:
        return self.start_observing([(case, transform)], disabled)()[0]

    def trace(self, case: Case) -> Trace:
        trace: Trace = self._ask("trace", case)
        return trace

    def lines_run(self, cases: Sequence[Case]) -> set[tuple[str, int]]:
        return set(self._ask("lines_run", cases))

    def _ask(self, method: str, *args: Any) -> Any:
        self._finish()
        self._send(method, *args)
        return self._receive()

    def _finish(self) -> None:
        """Take in the answer that is still to come, since only one question may be open at a time."""
        self._pending()

    def _send(self, method: str, *args: Any) -> None:
        with suppress(ConnectionError):  # it has died, which the next receive reports
            self._channel.send((method, args))

    def _receive(self) -> Any:
        try:
            answer = self._channel.receive()
        except EOFError:
            how = ending(self._stop())
            raise Stopped(f"The adapter's process ended {how} before the check was done.") from None
        if isinstance(answer, ParityError):
            raise answer
        return answer

    def _stop(self) -> int:
        if self._status is None:
            self._status = self.nursery.stop(self._pid)
            self._channel.close()
        return self._status
