"""One symbolic call: the branches that it takes, and whatever casts doubt on its trace."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from parity_harness.search.proof import terms
from parity_harness.search.proof.terms import ONE, Signs, Term
from parity_harness.search.proof.tracer.axes import Axes

_MAX_BRANCHES = 48
_serials = itertools.count()


class Escape(BaseException):
    """The call cannot be followed further. It is also noted as a doubt, so that catching it hides nothing."""


class Run:
    """`forced` are the outcomes of its first branches. `files` hold the side's own code.

    A symbolic number reaches torch as a stand-in, a plain number that the operators then recognise. So torch picks
    the overload, the dtype and the backward formula that it would in training. Two runs whose `salt` differs use other
    stand-ins and other sizes, and give the same terms only if neither leaked into them.
    """

    def __init__(self, files: Collection[str], dtype: str, axes: Axes, forced: Sequence[bool], salt: int = 0) -> None:
        self.serial = next(_serials)
        self.files = files
        self.dtype = dtype
        self.axes = axes
        self.branches: dict[Term, bool] = {}
        self.doubt: str | None = None
        self.has_escaped = False
        # The calls that were given a length as a plain number, and have not turned out to be torch's.
        self.lengths_read: dict[tuple[FrameType, int], str] = {}
        # The memory of tensors that share it at some lengths or layouts, and not at others.
        self.maybe_shared: list[object] = []
        self._forced = forced
        self._signs: dict[Term, Signs] = {}
        self._salt = salt
        self._stand_ins: dict[tuple[Term, bool], float] = {}
        self._meanings: dict[float, Term] = {}

    def decide(self, test: Term) -> bool:
        """Return the outcome of a branch on this run. Another run takes the other way."""
        if test.op == "constant":
            return test is ONE
        if test.axes:
            self.escape("it branches on one token")
        if any(part.op == "unknown" for part in terms.parts_of(test)):  # two that look alike need not be equal
            test = terms.every(
                [test, terms.unknown("it branches on what is not known", terms.constant(len(self.branches)))]
            )
        # A term that may be NaN has no sign, and fails a test and its opposite alike.
        is_plain = test.op == "sign" and test.is_total
        tested, wanted = (test.args[0], test.detail) if is_plain else (test, terms.POSITIVE)
        possible = self._signs.get(tested) or _signs_of(tested)
        if possible <= wanted or possible.isdisjoint(wanted):
            return bool(possible <= wanted)
        number = len(self.branches)
        if number == _MAX_BRANCHES:
            self.escape("it branches too often")
        outcome = self.branches[test] = self._forced[number] if number < len(self._forced) else True
        self._signs[tested] = possible & wanted if outcome else possible - wanted
        return outcome

    def stand_in(self, term: Term, is_integer: bool) -> float:
        if is_integer and (size := self.axes.size_counting(term)):
            return size
        if (term, is_integer) not in self._stand_ins:
            number = 2 * len(self._stand_ins) + self._salt
            value = 30_011 + number if is_integer else 0.6180339887498949 + number / 997
            self._stand_ins[term, is_integer] = value
            self._meanings[value] = term
        return self._stand_ins[term, is_integer]

    def meaning(self, number: float) -> Term:
        """Return the term for a number that reached an operator. torch's own backward pass may divide by a size."""
        return self._meanings.get(number) or self.axes.count_of_size(number) or terms.as_term(number)

    def is_own(self, frame: FrameType) -> bool:
        return frame.f_globals.get("__file__") in self.files

    def placed(self, reason: str, frame: FrameType | None = None) -> str:
        """Add the line of the side's own code that is running."""
        frame = frame or sys._getframe(1)
        while frame and not self.is_own(frame):
            frame = frame.f_back
        return f"{reason} ({os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno})" if frame else reason

    def suspect(self, reason: str, frame: FrameType | None = None) -> None:
        """Go on, since the trace may still lead to a counterexample, but let nothing be proved of it."""
        self.doubt = self.doubt or self.placed(reason, frame)

    def escape(self, reason: str) -> NoReturn:
        self.suspect(reason)
        self.has_escaped = True
        raise Escape

    def refuse_lengths_read(self) -> None:
        for reason in self.lengths_read.values():
            self.doubt = self.doubt or reason
            self.escape(reason)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Run the tracer's own code at full speed."""
        watcher: Callable[..., Any] | None = sys.gettrace()
        sys.settrace(None)
        try:
            yield
        finally:
            sys.settrace(watcher)


def _signs_of(term: Term) -> Signs:
    """Return the signs that a term may have, so far as that is plain. It spares a run for each check of an option."""
    if term.op == "variable":
        bounds = term.detail
        if (bounds.gt is not None and bounds.gt >= 0) or (bounds.ge is not None and bounds.ge > 0):
            return terms.POSITIVE
        if bounds.ge == 0:
            return terms.POSITIVE | terms.NIL
    return terms.POSITIVE | terms.NIL if term.is_count and term.is_total else terms.ANY_SIGN
