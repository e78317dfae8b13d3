"""The contract: how near is near enough. No tolerance lives anywhere else. `parity_cli.contract` loads one."""

import importlib
import os
import sys
from types import SimpleNamespace
from typing import cast

from parity_harness.contract.model import Cell, Contract

__all__ = ["Cell", "Contract", "load_contract"]

# A prediction is rebuilt from other runs, so it is never bitwise, whatever the contract.
PREDICTION_CELL = Cell("applicable", "conditioned", factor=8.0)


def load_contract(name_or_file: str | os.PathLike[str] = "default") -> Contract:
    """Call `parity_cli.load_contract`, for programs that import it from here."""
    if "parity_harness.worker" in sys.modules:  # which may lack parity_cli, and wants this one cell, to explain with
        return cast(Contract, SimpleNamespace(resolve=lambda *_: PREDICTION_CELL))
    return cast(Contract, importlib.import_module("parity_cli").load_contract(name_or_file))
