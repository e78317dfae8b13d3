"""Calls one function on a case, the way a trainer would, and turns what happened into an `Observation`."""

from __future__ import annotations

import traceback
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from parity_harness.case import SAMPLE, Array, Case, Note, Observation
from parity_harness.decision import Site, Trace
from parity_harness.interface import LABELS
from parity_harness.sides.tracing import Tracer
from parity_harness.sides.transforms import other_values, transformed
from parity_harness.targets.base import BadReturn, Call, Inputs, Modules, Returned, Target
from parity_stubs.errors import ParityError

if TYPE_CHECKING:
    from jaxtyping import Float

MAX_ERROR_CHARACTERS = 500
# The incoming gradient of a per-token result: uneven, and exact in every dtype.
_COTANGENT = np.array([1.0, -0.5, 2.0, 0.25, 0.0, -1.0, 0.5])
_TASKS = ("induction", "deduction", "abduction")
_ONE_ELEMENT = Note("other", "shape", "The adapter's loss has one element but is not a scalar, as upstream's is.")


@dataclass(frozen=True)
class Side:
    """One function, bound to its target. `files` are the side's own, which an exception is traced to."""

    target: Target
    call: Call
    modules: Modules
    device: torch.device
    files: Collection[str] = ()

    def observe(self, case: Case, transform: str = "", disabled: Collection[Site] = ()) -> Observation:
        """Run forward and backward. `transform` names an invariance, and `disabled` operations to switch off."""
        inputs = self.inputs(case)
        policy = self.target.interface.policy
        try:
            with Tracer(disabled=disabled) if disabled else nullcontext():
                returned = self.forward(case, inputs, transform)
            value = self._array(returned.value)
            if policy and returned.value.requires_grad:
                self.scaled(case, returned.value).backward()  # type: ignore[no-untyped-call]
        except Exception as error:
            return self.failed(error)
        gradient = inputs[policy.name].grad if policy else None
        return replace(
            self.observation(case, returned, gradient, value),
            edited=tuple(name for name in case.arrays if name in inputs and not self._intact(case, name, inputs[name])),
        )

    def trace(self, case: Case) -> Trace:
        """Run forward under watch. A call that raises gives what was seen until then."""
        inputs = self.inputs(case)
        tracer = Tracer(inputs.values(), read_code=case.regime == SAMPLE)
        with suppress(Exception):
            self.forward(replace(case, packed=()), inputs, watch=tracer)
        return tracer.result()

    def inputs(self, case: Case) -> dict[str, Any]:
        """Return fresh tensors, so that no side sees another's edits, and alignment is the same on every call."""
        inputs: dict[str, Any] = {}
        dtype = getattr(torch, case.dtype)
        for field in self.target.interface.fields:
            array = case.arrays.get(field.name)
            if array is None or field.role in LABELS:
                inputs[field.name] = None if array is None else _labels(field.role, array)
                continue
            tensor = torch.from_numpy(array)
            kind = dtype if field.is_float else torch.int64 if field.integer else tensor.dtype
            inputs[field.name] = tensor.to(self.device, kind, copy=True, memory_format=torch.contiguous_format)
        if policy := self.target.interface.policy:
            inputs[policy.name].requires_grad_()
        return inputs

    def forward(
        self, case: Case, inputs: Inputs, transform: str = "", watch: AbstractContextManager[Any] | None = None
    ) -> Returned:
        def call(inputs: Inputs) -> Any:
            with watch or nullcontext():
                return self.call(inputs, case.options)

        if case.packed:
            parts = {name: value.split(case.packed) for name, value in inputs.items() if value is not None}
            sequences = [{**inputs, **{name: parts[name][at] for name in parts}} for at in range(len(case.packed))]
            return self._checked(self.target.through_trainer(call, sequences, self.modules))
        if not transform:
            return self._checked(self.target.unpack(call(inputs)))

        def run(inputs: Inputs) -> Any:
            return self._checked(self.target.unpack(call(inputs))).value

        if transform != "after_others":
            return Returned(transformed(transform, run, inputs, self.target.interface))
        self._decoy(case)
        value = run(inputs)
        self._decoy(case)  # between forward and backward, as the next sequence of a packed batch is
        return Returned(value)

    def scaled(self, case: Case, value: Float[torch.Tensor, "*value"]) -> Float[torch.Tensor, ""]:
        """Return what is back-propagated. Handing `backward` the factor instead would make torch import sympy."""
        if not value.dim():
            return value * case.scale
        return (value * torch.from_numpy(cotangent(case, value.shape)).to(value)).sum()

    def observation(
        self, case: Case, returned: Returned, gradient: torch.Tensor | None, value: Array | None = None
    ) -> Observation:
        return Observation(
            value=self._array(returned.value) if value is None else value,
            gradient=None if gradient is None else self._array(gradient),
            metrics=self._metrics(returned.metrics) if case.dtype == "float64" else {},
            notes=returned.notes,
            form=returned.form,
            dtype=str(returned.value.dtype).removeprefix("torch."),
        )

    def failed(self, error: Exception) -> Observation:
        if isinstance(error, ParityError):
            raise error
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error) or "bad_alloc" in str(error):
            raise ParityError("A call ran out of memory. If the adapter really needs more, raise --memory-limit.")
        if isinstance(error, ImportError):
            raise ParityError(
                f"An import failed during a call: {error}. Install it, or use --python or --upstream-rev."
            )
        frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        where = next((frame for frame in reversed(frames) if frame[0] in self.files), None)
        text = str(error) if isinstance(error, BadReturn) else f"raises {type(error).__name__}: {error}"
        return Observation(error=text.strip().rstrip(":")[:MAX_ERROR_CHARACTERS], where=where)

    def _checked(self, returned: Returned) -> Returned:
        value = returned.value
        if value.device.type != self.device.type:
            raise ParityError(f"A result came back on {value.device}, and {self.device} was asked for.")
        if self.target.outputs or not value.dim():
            return returned
        if value.numel() != 1:
            raise BadReturn(f"returns a loss of shape {list(value.shape)}, where the trainer needs a scalar")
        return replace(returned, value=value.reshape(()), notes=(*returned.notes, _ONE_ELEMENT))

    def _decoy(self, case: Case) -> None:
        """Make a call of the same shape, with other values and other options."""
        inputs, interface = self.inputs(case), self.target.interface
        for field in interface.present(case):
            if field.is_float:
                inputs[field.name] = other_values(field, inputs[field.name]).requires_grad_(field == interface.policy)
        options = dict(case.options)
        for option in interface.options:
            if isinstance(value := options.get(option.name), float) and not option.problem(value * 0.875):
                options[option.name] = value * 0.875
        with suppress(Exception):
            self.call(inputs, options)

    def _intact(self, case: Case, name: str, now: Any) -> bool:
        before = case.arrays[name]
        if isinstance(now, np.ndarray):
            return bool(np.array_equal(now, _labels("task" if name == "task" else "group", before)))
        after = (now.float() if now.dtype is torch.bfloat16 else now).numpy(force=True)
        return after.shape == before.shape and bool(not np.count_nonzero(after != before) or np.isnan(before).any())

    def _array(self, tensor: torch.Tensor) -> Array:
        return tensor.detach().to("cpu", torch.float64, copy=True).numpy()

    def _metrics(self, metrics: Mapping[str, Any]) -> dict[str, Array]:
        return {
            str(name): self._array(value) if isinstance(value, torch.Tensor) else np.asarray(float(value))
            for name, value in metrics.items()
            if isinstance(value, torch.Tensor | int | float)
        }


def cotangent(case: Case, shape: tuple[int, ...]) -> Array:
    return case.scale * np.resize(_COTANGENT, shape)


def _labels(role: str, numbers: Array) -> Array:
    """Return labels as a trainer holds them: strings, in an array of objects."""
    names = _TASKS if role == "task" else ()
    return np.array([names[n] if n < len(names) else f"{role}-{n}" for n in numbers.tolist()], dtype=object)
