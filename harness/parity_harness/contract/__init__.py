"""The contract: how near is near enough. No tolerance lives anywhere else. `parity_cli.contract` loads one."""

import importlib
import os
from typing import cast

from parity_harness.contract.model import Cell, Contract

__all__ = ["Cell", "Contract", "load_contract"]


def load_contract(name_or_file: str | os.PathLike[str] = "default") -> Contract:
    """Call `parity_cli.load_contract`, for programs that import it from here."""
    return cast(Contract, importlib.import_module("parity_cli").load_contract(name_or_file))
