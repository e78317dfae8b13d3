"""Loads upstream's function as a side."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from parity_harness.request import Live
from parity_harness.sides.side import Side
from parity_harness.targets import target_for
from parity_stubs.errors import ParityError
from parity_stubs.loader import Package


def load_upstream(live: Live, device: torch.device) -> tuple[Side, Package]:
    """Return a private copy, which nothing else in this process can import or change."""
    target = target_for(live.interface)
    package = Package(live.tree, whole={target.project.module})
    try:
        with eager():
            function = getattr(package.module(target.project.module), live.interface.function)
            call, _ = target.bind(function, package.module, None)
    except ParityError:
        raise
    except (Exception, SystemExit) as error:
        raise ParityError(
            f"Cannot load {target.project.module} at {live.origin.revision}: {type(error).__name__}: {error}"
        ) from None
    return Side(target, call, package.module, device), package


def uncompiled(function: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `torch.compile`, which costs seconds to import and would compile anew for each shape."""
    return uncompiled if function is None else function


@contextmanager
def eager() -> Iterator[None]:
    real, torch.compile = torch.compile, uncompiled  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.compile = real
