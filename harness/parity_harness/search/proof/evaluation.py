"""Gives formulas numbers, or a shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, reduce
from typing import Any

import numpy as np

from parity_harness.model.case import Array
from parity_harness.model.interface import BATCH
from parity_harness.search.proof import terms
from parity_harness.search.proof.terms import Term, Variable

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "mul": np.multiply,
    "div": np.divide,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "if": np.where,
}


def evaluator(values: Mapping[str, Any]) -> Callable[[Term], Array]:
    """Return what works a term out in float64, as an array of rows and tokens. What is not known comes out as NaN."""
    return evaluator_of(lambda item: laid_out(np.asarray(values[item.name], np.float64)[item.index], item.axes))


def evaluator_of(value_of: Callable[[Variable], Array]) -> Callable[[Term], Array]:
    @cache
    def evaluate(term: Term) -> Array:
        args = [evaluate(arg) for arg in term.args]
        if term.op in _FUNCTIONS:
            with np.errstate(all="ignore"):
                return _FUNCTIONS[term.op](*args)
        if term.op == "variable":
            return value_of(term.detail)
        if term.op == "sign":
            return np.isin(np.sign(args[0]), list(term.detail)).astype(np.float64)
        if term.op == "sum":
            return args[0].sum(BATCH.index(term.detail), keepdims=True)
        return np.full((1, 1), float(term.detail) if term.op == "constant" else np.nan)

    return evaluate


def laid_out(array: Array, axes: tuple[str, ...]) -> Array:
    """Return an array with rows first and tokens second, whichever of the two it has."""
    missing = [axis for axis in BATCH if axis not in axes]
    padded = np.reshape(array, (*np.shape(array), *[1] * len(missing)))
    return padded.transpose([[*axes, *missing].index(axis) for axis in BATCH])


def at_shape(term: Term, sizes: Mapping[str, int], position: Mapping[str, int]) -> Term:
    """Write out a term for some lengths. `position` says which row and token are "this" one."""
    lengths = {terms.length(axis): terms.constant(size) for axis, size in sizes.items()}

    @cache
    def visit(part: Term, place: tuple[tuple[str, int], ...]) -> Term:
        here = {axis: index for axis, index in place if axis in part.axes}
        if part.op == "variable" and part.axes:
            return terms.variable(replace(part.detail, axes=(), index=tuple(map(here.get, part.detail.axes))))
        if part.op == "sum":
            places = [(*here.items(), (part.detail, index)) for index in range(sizes[part.detail])]
            return reduce(terms.add, [visit(part.args[0], inner) for inner in places])
        return lengths.get(part) or terms.rebuilt(part, tuple(visit(arg, tuple(here.items())) for arg in part.args))

    return visit(term, tuple(position.items()))


def all_alike(term: Term) -> Term:
    """Write out a term for a batch of any size whose tokens are all the same."""

    @cache
    def visit(part: Term) -> Term:
        if part.op == "variable":
            return terms.variable(replace(part.detail, axes=()))
        args = tuple(map(visit, part.args))
        return terms.length(part.detail) * args[0] if part.op == "sum" else terms.rebuilt(part, args)

    return visit(term)


def substituted(term: Term, changes: Mapping[Term, Term]) -> Term:
    return terms.rewritten(term, lambda part: changes.get(part, part))
