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

    def expect(self, case: Case) -> Expectation:
        """Return the cheap estimate of the conditioning, which is all that a passing case needs."""
        method = {"autograd": conditioning.by_autograd, "noise": conditioning.by_size, "own": conditioning.by_target}
        return method[self.side.target.conditioning](self.side, case)

    def refine(self, case: Case, known: Expectation) -> Expectation:
        """Return the full estimate, which is never smaller."""
        method = {"autograd": conditioning.by_differences, "noise": conditioning.by_noise}
        refine = method.get(self.side.target.conditioning)
        return refine(self.side, case, known) if refine else known

    def native(self, case: Case, transform: str = "") -> Observation:
        """Return upstream's observation in the case's own dtype."""
        return self.side.observe(case, transform)

    def narrows(self, case: Case) -> bool:
        return self.side.trace(case).narrows

    def edges(self, case: Case, edge_eps: float, dtype: str) -> Array:
        return near_edges(self.side, case, edge_eps, dtype)
