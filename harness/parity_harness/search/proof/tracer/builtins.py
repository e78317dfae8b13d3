"""`float`, `int`, `len` and torch's factories as the traced code sees them. The real ones need plain numbers."""

from __future__ import annotations

from typing import Any

import torch

from parity_harness.search.proof import terms
from parity_harness.search.proof.tracer.numbers import Number
from parity_harness.search.proof.tracer.tensors import Symbolic


class _Conversion(type):
    """A class that passes for `real` in `isinstance`, in a union and in a comparison."""

    real: type

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        value = args[0] if len(args) == 1 and not kwargs else None
        if type(value) is Symbolic:
            args = (value := value.item(),)
        if type(value) is not Number:
            return cls.real(*args, **kwargs)
        is_exact = cls.real is float or value.term.is_integer
        return Number(value.run, value.term if is_exact else terms.call("trunc", value.term), cls.real is int)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.real)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __hash__(cls) -> int:
        return hash(cls.real)

    def __or__(cls, other: Any) -> Any:
        return cls.real | (other.real if isinstance(other, _Conversion) else other)

    def __ror__(cls, other: Any) -> Any:
        return other | cls.real


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


def _taking_sizes_apart(factory: Any, leading: int) -> Any:
    """torch takes a symbol in `ones((rows, tokens))`, and not in `ones(rows, tokens)`."""

    def function(*args: Any, **kwargs: Any) -> Any:
        sizes = args[leading:]
        return factory(*args[:leading], *([sizes] if len(sizes) > 1 else sizes), **kwargs)

    return function


_FACTORIES = ("zeros", "ones", "empty")
FACTORIES = {name: _taking_sizes_apart(getattr(torch, name), 0) for name in _FACTORIES}
METHODS = {f"new_{name}": _taking_sizes_apart(getattr(torch.Tensor, f"new_{name}"), 1) for name in _FACTORIES}
SHADOWS: dict[str, Any] = {
    "float": _Conversion("float", (), {"real": float}),
    "int": _Conversion("int", (), {"real": int}),
    "len": _len,
}
