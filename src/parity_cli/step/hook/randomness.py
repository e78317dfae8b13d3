"""Watches the global random generators from the first call of a model to the step."""

from __future__ import annotations

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .record import Record

_OTHER_SEED = 0x5EED


class Randomness:
    """With `reseed`, the step draws other numbers from the same weights, which shows whether it depends on them."""

    def __init__(self, record: Record, *, reseed: bool) -> None:
        self.record = record
        self.reseed = reseed
        self.at_start: str | None = None
        self.sampling_states: list[torch.Tensor] = []

    def start(self) -> None:
        if self.at_start is not None:
            return
        if self.reseed:
            random.seed(_OTHER_SEED)
            torch.manual_seed(_OTHER_SEED)
            if "numpy.random" in sys.modules:
                sys.modules["numpy.random"].seed(_OTHER_SEED)
        self.at_start = _digest()

    def stop(self) -> None:
        now = _digest()
        self.record.fields["random_state"] = "" if self.at_start in (None, now) else now

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Sample from a stream apart, so that a run which samples goes on like one which replays."""
        outside = _torch_states()
        _set_torch_states(self.sampling_states)
        try:
            yield
        finally:
            self.sampling_states = _torch_states()
            _set_torch_states(outside)


def _torch_states() -> list[torch.Tensor]:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        states.append(torch.cuda.get_rng_state())
    return states


def _set_torch_states(states: list[torch.Tensor]) -> None:
    for restore, state in zip((torch.set_rng_state, torch.cuda.set_rng_state), states):
        restore(state)


def _digest() -> str:
    states = [random.getstate(), *(state.tolist() for state in _torch_states())]
    if "numpy.random" in sys.modules:
        _, key, *position = sys.modules["numpy.random"].get_state()
        states.append([key.tolist(), position])
    return hashlib.sha256(repr(states).encode()).hexdigest()
