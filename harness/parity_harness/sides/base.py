"""What the engine may ask of a side, be it a function in a process of its own or a recording of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, Protocol

from parity_harness.model.case import Array, Case, Expectation, Observation
from parity_harness.model.function import Loaded
from parity_harness.model.trace import Alteration, Trace
from parity_harness.relations.base import Invariance
from parity_harness.sides.memory import Memory

# A case, and the invariance under which to call it, if any.
Call = tuple[Case, Invariance | None]


class Unanswerable(Exception):
    """Only live code could say."""


class Side(Protocol):
    """A method whose name begins with `start` returns at once. Calling its result waits for the answer."""

    @property
    def is_live(self) -> bool: ...

    def loaded(self) -> Loaded: ...

    def start_observing(self, calls: Sequence[Call]) -> Callable[[], list[Observation]]:
        """Run each case in its own dtype."""

    def observe(
        self, case: Case, invariance: Invariance | None = None, alteration: Alteration | None = None
    ) -> Observation: ...

    def start_expecting(self, cases: Sequence[Case]) -> Callable[[], list[Expectation]]:
        """Run each case in float64, with a cheap estimate of the reach of rounding. A case that holds needs no more."""

    def expect(self, case: Case, alteration: Alteration | None = None) -> Expectation: ...

    def refine(self, case: Case, known: Expectation) -> Expectation:
        """Return the full estimate, which is never smaller."""

    def widen(self, case: Case, known: Expectation) -> Expectation:
        """Add the rounding of the function's intermediate results, which its inputs alone may not show."""

    def trace(self, case: Case, *, read_code: bool = False) -> Trace: ...

    def near_thresholds(self, case: Case, eps: float, dtype: str) -> Array:
        """Return the tokens for which a decision changes if the inputs move by `eps` eps, or if it runs in `dtype`."""

    def uses_float32(self, case: Case) -> bool:
        """Tell whether arithmetic in float32, or narrower, reaches the result of a float64 case."""


class Worker(Protocol):
    """Starts and stops the sides' processes, within one time limit."""

    # None unless the worker outlives a run.
    memory: Memory | None

    def start(self) -> tuple[int, Connection]: ...

    def stop(self, pid: int) -> int:
        """End a process. Return its exit status, or minus the signal that ended it."""

    def receive(self, connection: Connection) -> Any:
        """Return the next message. Raise `Stopped` once the time is up, and EOFError if the sender is gone."""

    def stopped(self, message: str) -> Exception:
        """Return the error for a run that cannot go on, with the last that the sides printed."""

    def note_files(self, files: Sequence[str]) -> None:
        """Take note of some of the user's files that a side has read."""

    def show(self, what: str, done: int = 0, total: int = 0) -> None:
        """Say how far the work has come."""
