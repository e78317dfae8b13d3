"""The `parity` command, and its Python API. The names in `__all__` are the whole public surface."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parity_cli.api import Result, assert_parity, check, port, vet
    from parity_cli.contract import load_contract
    from parity_harness.contract import Cell, Contract
    from parity_stubs.errors import ParityError

__all__ = ["Cell", "Contract", "ParityError", "Result", "assert_parity", "check", "load_contract", "port", "vet"]

_HOMES = {
    "parity_stubs.errors": {"ParityError"},
    "parity_harness.contract": {"Cell", "Contract"},
    "parity_cli.contract": {"load_contract"},
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `parity --help` pays for none of it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names), "parity_cli.api")
    return getattr(importlib.import_module(home), name)
