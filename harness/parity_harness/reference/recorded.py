"""Upstream's stored answers. They were made free of tokens near a threshold, and cannot answer a new case."""

from __future__ import annotations

from collections.abc import Iterable

from parity_harness.case import Case, Expectation, Observation
from parity_harness.stored import Answer


class Unanswerable(Exception):
    """Only live code could say."""


class RecordedReference:
    def __init__(self, answers: Iterable[Answer], narrows: bool) -> None:
        self.answers = {answer.case: answer for answer in answers}
        self._narrows = narrows

    def expect(self, case: Case) -> Expectation:
        if case not in self.answers:
            raise Unanswerable
        return self.answers[case].expectation

    def refine(self, case: Case, known: Expectation) -> Expectation:
        return known

    def native(self, case: Case) -> Observation:
        """Return upstream in the case's own dtype. A float64 case stores it once."""
        if case not in self.answers:
            raise Unanswerable
        return self.answers[case].native or self.answers[case].expectation.observation

    def narrows(self, case: Case) -> bool:
        return self._narrows
