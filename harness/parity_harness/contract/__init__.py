"""The contract: how near is near enough. No tolerance lives anywhere else."""

from parity_harness.contract.loader import load_contract
from parity_harness.contract.model import Cell, Contract

__all__ = ["Cell", "Contract", "load_contract"]
