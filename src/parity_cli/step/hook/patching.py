"""Wraps other people's functions, now or as soon as their module is imported."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

Wrapper = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)`. A name that this version lacks is left alone."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def new_definers(instance: Any, method: str, seen: set[type]) -> Iterator[type]:
    """Yield the classes of `instance` that define `method` and are not in `seen`, which is updated."""
    for cls in type(instance).__mro__:
        if cls not in seen:
            seen.add(cls)
            if isinstance(vars(cls).get(method), FunctionType):
                yield cls


def when_imported(name: str, patch: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, patch))


class _Finder:
    """Stays installed, since libraries probe with `find_spec` long before they import."""

    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self.name = name
        self.patch = patch
        self.searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self.searching = False
        if spec is not None:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, original: Wrapper, module: ModuleType) -> None:
        original(module)
        if module.__name__ == self.name:  # one loader may serve many modules
            self.patch(module)
