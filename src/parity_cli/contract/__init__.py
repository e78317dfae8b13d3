"""Loads and validates contracts. The records that result are in `parity_harness.contract`."""

from parity_cli.contract.loader import load_contract

__all__ = ["load_contract"]
