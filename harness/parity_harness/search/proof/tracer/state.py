"""What a function can reach besides its arguments, and whether a call has changed it."""

from __future__ import annotations

import functools
import gc
import re
import sys
from collections import deque
from collections.abc import Collection, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from parity_harness.search.proof.tracer.numbers import Number
from parity_harness.search.proof.tracer.tensors import Symbolic
from parity_stubs.stand_ins import Config, StandIn

# What these modules offer depends on its arguments alone, apart from the names below.
_PURE = re.compile(
    r"_?(builtins|abc|collections|contextlib|copy|dataclasses|enum|functools|itertools|math|numbers|operator|types"
    r"|typing|typing_extensions|warnings|logging|jaxtyping|parity_harness|parity_stubs|__future__)(\..*)?"
    r"|numpy(\._?core.*)?|torch(\.(_C|_compile|_tensor|_VF|_jit_internal|functional|nn|autograd|amp|special|linalg|utils)\b.*)?"
)
OUTSIDE = re.compile(
    r"is_\w*(enabled|available|initialized|compiling|scripting|tracing)|get_(?!default_dtype)\w*(dtype|device|threads)"
    r"|\w*seed|\w*rng_state|random|cuda|distributed|backends|__class__|__globals__|__closure__|isEnabledFor"
    r"|load|loadtxt|fromfile|needs_input_grad|global_step|epoch|set_default_\w+"
)
# What their objects hold is their own business.
_OPAQUE = ("logging", "typing", "dataclasses", "jaxtyping", "parity_")
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, type(...), torch.dtype, np.generic)


class Snapshot:
    """Two snapshots are equal if nothing that an object holds was changed between them.

    `outside` names something in it that can depend on more than its arguments, such as a clock or an iterator.
    """

    def __init__(self, root: Any, files: Collection[str]) -> None:
        self.outside: str | None = None
        self._files = files
        self._seen: dict[int, Any] = {}
        self._contents: list[Any] = []
        waiting = [root]
        while waiting:
            value = waiting.pop()
            if type(value) is not Number and isinstance(value, _SCALARS):
                self._contents.append(repr(value))
                continue
            self._contents.append(id(value))
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._held_by(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._contents == other._contents

    def _held_by(self, value: Any) -> Iterator[Any]:
        if type(value) in (Number, Symbolic) or isinstance(value, StandIn | torch.autograd.function.FunctionCtx):
            return
        if isinstance(value, dict) and type(value).__module__.startswith("parity_harness."):
            return  # a convention makes it for one call, as it does the table that a trainer logs to
        if isinstance(value, ModuleType):
            if not type(value.__loader__).__module__.startswith(
                "parity_stubs."
            ):  # it may have no file until it is used
                self._note(value.__name__, value.__name__)
        elif isinstance(value, FunctionType | BuiltinFunctionType | MethodType):
            yield from self._held_by_function(value)
        elif isinstance(value, type):
            if self._is_own(value.__module__):
                yield from value.__bases__
                yield from (item for key, item in vars(value).items() if _is_declared(value, key, item))
            else:
                self._note(value.__module__, value.__name__)
        elif isinstance(value, torch.Tensor):
            yield value._version
        elif isinstance(value, np.ndarray):
            yield value.tobytes()
        else:
            yield from self._held_by_instance(value)

    def _held_by_function(self, function: Any) -> Iterator[Any]:
        owner = getattr(function, "__self__", None)
        if owner is not None and not isinstance(owner, ModuleType):
            yield owner
        if isinstance(function, MethodType):
            yield function.__func__
        elif isinstance(function, BuiltinFunctionType):
            self._note(function.__module__ or "builtins", function.__name__)
        elif function.__globals__.get("__file__") in self._files:
            yield from (function.__defaults__, function.__kwdefaults__, vars(function))
            yield from (cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell))
        else:
            self._note(function.__globals__.get("__name__", ""), function.__name__)
            yield getattr(function, "__wrapped__", None)

    def _held_by_instance(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        yield kind
        if hasattr(kind, "__next__"):
            self.outside = self.outside or "an iterator"
        if isinstance(value, dict):
            yield from (item for pair in value.items() for item in pair)
        elif isinstance(value, list | tuple | set | frozenset | deque | bytearray):
            yield from value
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield value.fget
        elif hasattr(kind, "cache_info"):
            yield from gc.get_referents(value)  # an `lru_cache`, which shows its results in no other way
        if isinstance(value, Config | SimpleNamespace) or not kind.__module__.startswith(_OPAQUE):
            yield getattr(value, "__dict__", None)
            slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
            yield from (getattr(value, name, None) for name in slots)

    def _is_own(self, module: str) -> bool:
        return module in sys.modules and vars(sys.modules[module]).get("__file__") in self._files

    def _note(self, module: str, name: str) -> None:
        if not self._is_own(module) and (not is_pure(module) or OUTSIDE.fullmatch(name)):
            self.outside = self.outside or (module if name == module else f"{module}.{name}")


def is_pure(module: str) -> bool:
    return bool(_PURE.fullmatch(module))


def _is_declared(owner: type, key: str, item: Any) -> bool:
    """Leave out what Python, `dataclass` and `namedtuple` put in a class."""
    if isinstance(item, FunctionType | staticmethod) and not issubclass(owner, tuple):
        return key not in ("__repr__", "__replace__")
    return not key.startswith(("__", "_abc_", "_backward_cls"))


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
