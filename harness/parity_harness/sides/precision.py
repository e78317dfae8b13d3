"""Finds out whether arithmetic in float32, or narrower, reaches the result of a float64 case.

A count that is cast to float32 for a metric does not, and must not loosen the check.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from parity_harness.model.case import Case
from parity_harness.sides.runner import Runner

_NARROW = (torch.float32, torch.bfloat16, torch.float16)
# Large enough for bfloat16 to show it.
_FACTOR = 1 + 2.0**-6


def uses_float32(runner: Runner, case: Case) -> bool:
    plain = runner.observe(case)
    if plain.dtype != "float64":
        return plain.value is not None
    scaler = _ScaleNarrow()
    scaled = runner.observe(case, watch=scaler)
    same = (
        scaled.value is not None
        and np.array_equal(plain.value, scaled.value, equal_nan=True)  # type: ignore[arg-type]
        and all(np.array_equal(g, scaled.gradients.get(n, 0), equal_nan=True) for n, g in plain.gradients.items())
    )
    return (scaler.found_any and not same) or _graph_holds_narrow(runner, case)


def _graph_holds_narrow(runner: Runner, case: Case) -> bool:
    """A torch function mode does not reach into other threads, but what they compute still joins the graph."""
    waiting, seen = [runner.value(case, runner.inputs(case)).grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        saved = [
            getattr(node, name) for name in ("_saved_self", "_saved_other", "_saved_result") if hasattr(node, name)
        ]
        if any(isinstance(value, torch.Tensor) and value.dtype in _NARROW for value in saved):
            return True
        waiting += [parent for parent, _ in node.next_functions]
    return False


class _ScaleNarrow(TorchFunctionMode):
    """Scales every new narrow tensor. If the result then stays the same bit for bit, none of them reaches it."""

    found_any = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor) or result.dtype not in _NARROW:
            return result
        self.found_any = True
        is_new = not result._is_view() and all(result is not argument for argument in args)
        return result * _FACTOR if is_new else result
