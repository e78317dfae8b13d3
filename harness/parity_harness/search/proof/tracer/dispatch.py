"""Carries out each ATen operator on symbolic tensors. One that is not known here ends the trace."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from parity_harness.search.proof import operators, terms
from parity_harness.search.proof.terms import ONE, ZERO, Term
from parity_harness.search.proof.tracer.moves import MOVES
from parity_harness.search.proof.tracer.operation import Operation
from parity_harness.search.proof.tracer.reductions import REDUCTIONS
from parity_harness.search.proof.tracer.run import Run
from parity_harness.search.proof.tracer.tensors import Symbolic, elements_of, ids_of, symbolic

# Adding less than this to a count of 1 or more changes nothing in float32.
_ABSORBED = Fraction(1, 2**24)
_FILLS = {"zeros": ZERO, "ones": ONE, "empty": terms.unknown("it reads memory that was never written")}


class Dispatch(TorchDispatchMode):
    def __init__(self, run: Run) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and guarding against that would import the compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.run.unwatched(), torch._C.DisableTorchFunction():
            operation = Operation(self.run, func, args, kwargs or {})
            handler = _handler(operation)
            if handler is None or "out" in operation.kwargs:
                self.run.escape(f"it uses the operator {operation.name}")
            return operation.carried_out(handler)


def _handler(operation: Operation) -> Callable[[Operation], Any] | None:
    name = operation.name
    if name in operators.ELEMENTWISE:
        return _elementwise
    if name in operators.ON_TRUTHS:
        return _elementwise if operation.sample.dtype is torch.bool or _are_truths(operation) else None
    if _filling(name) in (*_FILLS, "full", "scalar_tensor"):
        return _filled
    return _OTHERS.get(name) or MOVES.get(name) or REDUCTIONS.get(name)


def _are_truths(operation: Operation) -> bool:
    """Masks held as integers may be combined bit by bit, but not inverted."""
    operands = [np.asarray(operation.operand(value), object) for value in operation.args]
    return len(operands) == 2 and all(term.is_truth for operand in operands for term in operand.flat)


def _elementwise(operation: Operation) -> Any:
    name, sample = operation.name, operation.sample
    formula = operators.ELEMENTWISE[operators.ON_TRUTHS.get(name, name)]
    if name == "log_sigmoid_forward":  # it also returns a buffer for its backward pass
        result = operation.result(np.frompyfunc(formula, 1, 1)(operation.operand(operation.args[0])), sample[0])
        return result, result
    if name == "add" and sample.dtype is torch.float32 and not operation.kwargs and len(operation.args) == 2:
        formula = _added_in_float32
    keywords = {key: operation.operand(value) for key, value in operation.kwargs.items()}
    operands = [operation.operand(value) for value in operation.args]
    return operation.result(np.frompyfunc(lambda *terms: formula(*terms, **keywords), len(operands), 1)(*operands))


def _added_in_float32(a: Term, b: Term) -> Term:
    """`count + 1e-8` guards a division, and is exactly `count` wherever that is not zero."""
    if a.is_count and b.op == "constant" and 0 < b.detail < _ABSORBED:
        return terms.where(operators.equal(a, ZERO), b, a)
    return a + b


def _filling(name: str) -> str:
    return name.removeprefix("new_").removesuffix("_like").removesuffix("_strided")


def _filled(operation: Operation) -> Any:
    return operation.result(_FILLS.get(_filling(operation.name)) or operation.operand(operation.args[-1]))


def _converted(operation: Operation) -> Any:
    if operation.sample.device.type != "cpu":
        operation.run.escape("it moves a tensor to another device")
    return operation.result(elements_of(operation.run, operation.args[0]))


def _lifted(operation: Operation) -> Any:
    (real,) = operation.args
    return Symbolic(operation.run, ids_of(operation.run, real), real.dtype)


def _positions(operation: Operation) -> Any:
    run = operation.run
    if any(run.meaning(value).op != "constant" for value in operation.args):
        run.escape("it numbers the tokens")
    return symbolic(run, elements_of(run, operation.sample), operation.sample.shape, operation.sample.dtype)


def _scalar(operation: Operation) -> Any:
    """torch's own code reads a number, which it can only do if that is constant."""
    (tensor,) = operation.args
    term = elements_of(operation.run, tensor).item()
    if term.op != "constant":
        operation.run.escape("it hands a tensor to code that needs a plain number")
    return type(operation.sample)(term.detail)


_OTHERS: dict[str, Callable[[Operation], Any]] = {
    "_to_copy": _converted,
    "lift_fresh": _lifted,
    "arange": _positions,
    **dict.fromkeys(("promote_types", "result_type", "is_same_size"), lambda operation: operation.sample),
    "_local_scalar_dense": _scalar,
}
