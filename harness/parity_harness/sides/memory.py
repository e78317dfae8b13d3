"""What upstream's code answered in earlier runs of `--watch`. Nothing of the user's code is ever kept."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable

from parity_harness.model.case import Expectation

# A sweep asks some 25 questions, of about 1 MB each.
_MAX_ANSWERS = 128

Pending = Callable[[], list[Expectation]]


class Memory:
    """Answers by all that they depend on. The one that was used longest ago is dropped first."""

    def __init__(self) -> None:
        self._answers: dict[bytes, list[Expectation]] = {}

    def recall(self, question: object, ask: Callable[[], Pending]) -> Pending:
        key = digest(question)
        known = self._answers.pop(key, None)
        pending = ask() if known is None else lambda: known
        return lambda: self._keep(key, pending())

    def _keep(self, key: bytes, answer: list[Expectation]) -> list[Expectation]:
        self._answers[key] = answer
        if len(self._answers) > _MAX_ANSWERS:
            del self._answers[next(iter(self._answers))]
        return answer


def digest(value: object) -> bytes:
    """Equal values may pickle differently, which only costs an answer that was known."""
    return hashlib.sha256(pickle.dumps(value, protocol=5)).digest()
