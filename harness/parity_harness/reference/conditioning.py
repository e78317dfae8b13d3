"""How far rounding could move upstream's result, learnt from upstream itself and not from its formula."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from parity_harness.case import Case, Expectation, Observation
from parity_harness.dtypes import FORMATS, grid
from parity_harness.interface import LOGPROBS, Interface, with_array
from parity_harness.sides.side import Side, cotangent

_STEP = 2.0**-26
_NOISE_RUNS = 3
_FLOAT64_NOISE = 2.0**-44
_ROUNDING_OPS = {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "rdiv", "rtruediv", "pow", "exp"}
_ROUNDING_OPS |= {"sum", "mean", "std", "var", "cumsum", "sqrt", "rsqrt", "bincount"}


def estimate(side: Side, case: Case) -> Expectation:
    """Return the cheap estimate, which is all that a passing case needs."""
    return {"autograd": by_autograd, "noise": by_size, "own": by_target}[side.target.conditioning](side, case)


def refine(side: Side, case: Case, known: Expectation) -> Expectation:
    """Return the full estimate, which is never smaller."""
    method = {"autograd": by_differences, "noise": by_noise}.get(side.target.conditioning)
    return method(side, case, known) if method else known


def by_autograd(side: Side, case: Case) -> Expectation:
    """Return |L| + sum |x dL/dx| for the value, and |g| + sum |x dg/dx| for each token's gradient."""
    interface, precise = side.target.interface, replace(case, dtype="float64")
    assert interface.policy is not None
    inputs = side.inputs(precise)
    names = [interface.policy.name]
    names += [field.name for field in interface.present(case) if field.is_float and field.name != names[0]]
    leaves = [inputs[name].requires_grad_() for name in names]
    try:
        returned = side.forward(precise, inputs)
        first = _gradients(side.scaled(case, returned.value), leaves, create_graph=True)
        second = _gradients(first[0], leaves, create_graph=False)
    except Exception as error:
        return Expectation(side.failed(error))
    observation = side.observation(case, returned, first[0])
    assert observation.value is not None

    # Below the smallest normal number, rounding is absolute and no longer relative.
    form = FORMATS[grid(case.dtype)]
    value_scale = abs(float(observation.value))
    gradient_scale = np.zeros(leaves[0].shape) if observation.gradient is None else np.abs(observation.gradient)
    for name, slope, curvature in zip(names, first, second, strict=True):
        if slope is None and curvature is None:
            continue
        size = np.abs(case.arrays[name], dtype=np.float64) + form.tiny / form.eps
        if slope is not None:
            value_scale += float(np.vdot(size, np.abs(slope.detach().cpu().numpy()))) / abs(case.scale)
        if curvature is not None:
            gradient_scale = gradient_scale + size * np.abs(curvature.cpu().numpy())
    if not case.is_finite:
        value_scale, gradient_scale = np.nan_to_num(value_scale), np.nan_to_num(gradient_scale)
    return Expectation(
        observation, np.asarray(value_scale), gradient_scale, gradient_scale.size, floor(interface, case)
    )


def by_differences(side: Side, case: Case, known: Expectation) -> Expectation:
    """Measure the same by moving each input, which also sees through a `detach`. Keep the larger of the two.

    Both points lie on one side of the case, so an exact tie between them cannot pass for a steep slope.
    """
    base = known.observation
    assert base.value is not None and known.value_scale is not None and known.gradient_scale is not None
    value_scale, gradient_scale = np.abs(base.value), 0.0 if base.gradient is None else np.abs(base.gradient)
    for field in side.target.interface.present(case):
        if field.is_float:
            values = case.arrays[field.name].astype(np.float64)
            moved = (with_array(case, field.name, values + steps * _STEP * np.abs(values)) for steps in (-1, -2))
            near, far = (side.observe(replace(other, dtype="float64")) for other in moved)
            if near.trouble or far.trouble:
                continue
            value_scale = value_scale + np.abs(far.value - near.value) / _STEP  # type: ignore[operator]
            if near.gradient is not None and far.gradient is not None:
                gradient_scale = gradient_scale + np.abs(far.gradient - near.gradient) / _STEP
    with _Unsaturated():
        nudged = side.observe(replace(case, dtype="float64"))
    if not nudged.trouble and nudged.gradient is not None and base.gradient is not None:
        gradient_scale = gradient_scale + np.abs(nudged.gradient - base.gradient) / _STEP
    return replace(
        known,
        value_scale=np.fmax(known.value_scale, value_scale),
        gradient_scale=np.fmax(known.gradient_scale, gradient_scale),
    )


def by_size(side: Side, case: Case) -> Expectation:
    """Return the least that `by_noise` could: the size of each output."""
    observation = side.observe(replace(case, dtype="float64"))
    if observation.value is None:
        return Expectation(observation)
    scale = np.abs(observation.value).max(axis=(-2, -1), keepdims=True, initial=0.0)
    return Expectation(observation, scale, None, 0, floor(side.target.interface, case))


def by_noise(side: Side, case: Case, known: Expectation) -> Expectation:
    """For code without a graph: run it with noise the size of a rounding on every operation, and see the result move.

    Whitening nearly equal rewards is ill-conditioned in its intermediate results, which moving the inputs would miss.
    """
    base, scale = known.observation.value, known.value_scale
    assert base is not None and scale is not None
    precise, spread = replace(case, dtype="float64"), np.zeros_like(scale)
    sizes = [FORMATS[grid(case.dtype)].eps, *[_FLOAT64_NOISE] * (case.dtype == "float64")]
    for size in sizes:
        for run in range(_NOISE_RUNS):
            try:
                value = side.forward(precise, side.inputs(precise), watch=_Noise(size, run)).value
            except Exception:
                continue
            moved = np.abs(value.detach().cpu().numpy() - base)
            spread = np.fmax(spread, moved.max(axis=(-2, -1), keepdims=True, initial=0.0) / size)
    return replace(known, value_scale=scale + spread)


def by_target(side: Side, case: Case) -> Expectation:
    observation: Observation = side.observe(replace(case, dtype="float64"))
    if observation.trouble:
        return Expectation(observation)
    assert observation.value is not None
    return side.target.own_conditioning(case, observation, cotangent(case, observation.value.shape))


def floor(interface: Interface, case: Case) -> float:
    """Bound what may multiply a number that has underflowed."""
    streams = [field.name for field in interface.present(case) if field.is_float and field.role not in LOGPROBS]
    factors = [float(np.abs(case.arrays[name]).max(initial=0.0)) for name in streams]
    factors += [abs(value) for value in case.options.values() if isinstance(value, float) and math.isfinite(value)]
    return math.prod(max(1.0, factor) for factor in (*factors, abs(case.scale)))


def _gradients(
    output: torch.Tensor | None, leaves: list[torch.Tensor], *, create_graph: bool
) -> list[torch.Tensor | None]:
    if output is None or not output.requires_grad:
        return [None] * len(leaves)
    return list(torch.autograd.grad(output.sum(), leaves, create_graph=create_graph, allow_unused=True))


class _Unsaturated(TorchFunctionMode):
    """Nudges each sigmoid and tanh. Their slope is worked out from the rounded result, which no input can show."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("sigmoid", "tanh"):
            result.data.mul_(1 - _STEP)
        return result


class _Noise(TorchFunctionMode):
    def __init__(self, size: float, seed: int) -> None:
        super().__init__()
        self._size, self._rng = size, np.random.default_rng(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        rounds = getattr(func, "__name__", "").strip("_") in _ROUNDING_OPS
        if rounds and isinstance(result, torch.Tensor) and result.is_floating_point() and not result.requires_grad:
            noise = self._rng.uniform(1 - self._size, 1 + self._size, result.shape)
            result.mul_(torch.as_tensor(noise, device=result.device))
        return result
