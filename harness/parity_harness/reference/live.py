"""Upstream's code, running in the worker, where the adapter never is."""

from __future__ import annotations

import torch

from parity_harness.case import Array, Case, Expectation, Observation
from parity_harness.reference import conditioning
from parity_harness.reference.edges import near_edges
from parity_harness.request import Live
from parity_harness.sides.upstream import load_upstream


class LiveReference:
    def __init__(self, live: Live, device: torch.device) -> None:
        self.side, package = load_upstream(live, device)
        self.hashes = package.hashes
        self._last: tuple[Case, Expectation] | None = None

    def expect(self, case: Case) -> Expectation:
        if self._last is None or not _is_twin(case, self._last[0]):
            self._last = case, conditioning.estimate(self.side, case)
        return self._last[1]

    def refine(self, case: Case, known: Expectation) -> Expectation:
        return conditioning.refine(self.side, case, known)

    def native(self, case: Case, transform: str = "") -> Observation:
        """Return upstream's observation in the case's own dtype."""
        return self.side.observe(case, transform)

    def narrows(self, case: Case) -> bool:
        return self.side.trace(case).narrows

    def edges(self, case: Case, edge_eps: float, dtype: str) -> Array:
        return near_edges(self.side, case, edge_eps, dtype)


def _is_twin(case: Case, earlier: Case) -> bool:
    """Tell whether `case` is the float32 form of a float64 case, whose expectation is then its own too."""
    return (
        (earlier.dtype, case.dtype) == ("float64", "float32")
        and (case.options, case.scale, case.packed) == (earlier.options, earlier.scale, earlier.packed)
        and case.arrays.keys() == earlier.arrays.keys()
        and all(array is earlier.arrays[name] for name, array in case.arrays.items())
    )
