"""The names in a function's own code, which show whether it can have used an option."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any

from parity_harness.model.function import CodeNames
from parity_harness.trainers.callee import Method, source_of


def code_names(loaded: Any) -> CodeNames:
    """Those of a class are the names in all the methods that it defines itself."""
    owner = loaded.owner if isinstance(loaded, Method) else loaded
    members = [member for member in vars(owner).values() if callable(member)] if isinstance(owner, type) else [owner]
    codes = [code for function in filter(None, map(source_of, members)) for code in _nested(function.__code__)]
    read: set[str] = set()
    for instruction in (item for code in codes for item in dis.get_instructions(code) if "LOAD" in item.opname):
        values = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        read.update(value for value in values if isinstance(value, str))
    return CodeNames(frozenset(read.union(*(code.co_varnames for code in codes))), frozenset(read))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
