"""What the command asks of the worker. The command has validated all of it."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from parity_harness.case import Case
from parity_harness.contract import Contract
from parity_harness.interface import Interface
from parity_harness.origin import Origin
from parity_harness.stored import Counterexample, Recording
from parity_harness.targets.base import Arguments
from parity_stubs.tree import Tree

DEFAULT_SEEDS = 12


@dataclass(frozen=True)
class Live:
    """An upstream whose code can be run."""

    origin: Origin
    interface: Interface
    tree: Tree


@dataclass(frozen=True)
class AdapterRequest:
    """`roots` are searched first. `named` is false for the default, and `bundled` is that package's folder.

    `mutated` holds syntax trees to run in place of some of the adapter's files.
    """

    spec: str
    roots: tuple[str, ...]
    bundled: str
    named: bool = True
    arguments: Arguments = field(default_factory=Arguments)
    mutated: Mapping[str, ast.Module] = field(default_factory=dict)


@dataclass(frozen=True)
class Runtime:
    device: str = "cpu"
    memory_limit: float = 8.0


@dataclass(frozen=True)
class Waiver:
    """A closed range of an input, of `log_ratio` or of an option, in which the adapter differs on purpose."""

    quantity: str
    reason: str
    low: float = -math.inf
    high: float = math.inf

    def __str__(self) -> str:
        if math.isinf(self.low) or math.isinf(self.high):
            return f"{self.quantity} {f'<= {self.high:g}' if math.isinf(self.low) else f'>= {self.low:g}'}"
        return f"{self.low:g} <= {self.quantity} <= {self.high:g}"


@dataclass(frozen=True)
class Sweep:
    """`dtypes` are the optional ones that were asked for, and `fixed` the options that are set for both sides."""

    contract: Contract
    seeds: int = DEFAULT_SEEDS
    dtypes: tuple[str, ...] = ()
    fixed: Mapping[str, Any] = field(default_factory=dict)
    waivers: tuple[Waiver, ...] = ()
    batches: tuple[Case, ...] = ()
    runtime: Runtime = field(default_factory=Runtime)


@dataclass(frozen=True)
class Check:
    """With `verdict_only`, stop at the first mismatch and do not explain it."""

    reference: Live | Recording
    adapter: AdapterRequest
    sweep: Sweep
    draw_map: bool = False
    verdict_only: bool = False


@dataclass(frozen=True)
class Diff:
    """With `stop_early`, the sweep ends once a change is beyond doubt."""

    before: Live
    after: Live
    sweep: Sweep
    stop_early: bool = False


@dataclass(frozen=True)
class Record:
    upstream: Live
    sweep: Sweep


@dataclass(frozen=True)
class Replay:
    """`tree` is for an adapter that imports more of upstream than a counterexample can stand in for."""

    counterexample: Counterexample
    adapter: AdapterRequest
    tree: Tree | None
    runtime: Runtime


@dataclass(frozen=True)
class Audit:
    check: Check


@dataclass(frozen=True)
class Probe:
    """Try upstream's function on a few cases, to learn whether it can be checked."""

    upstream: Live


Request = Check | Diff | Record | Replay | Audit | Probe
