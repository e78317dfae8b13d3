"""Loads a shipped contract by name, or a user's extension of one from a file.

A new table needs its defaults in contracts.toml, and a frozen dataclass as a field of `Contract`. A file's keys and
numbers are then checked against those defaults, and its types against the dataclass. Name a limit `min_*` if
lowering it loosens the contract.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from parity_cli.contract.cells import Changes, build_cells, choose
from parity_cli.contract.loosening import report_loosening
from parity_harness.contract.model import Contract, LogprobLimits
from parity_harness.model.dtypes import dtype_name
from parity_harness.relations.invariances import INVARIANCES
from parity_stubs.errors import ParityError, suggest
from parity_stubs.text import read_toml

VERSION = 1
_SHIPPED = Path(__file__).with_name("contracts.toml")
# These say what the code computes. A file that changed one would be judged by a rule that it does not state.
_FIXED = ("roles.", "logprobs.direction", "logprobs.pass_rule", "logprobs.formulas.")


def load_contract(name_or_file: str | os.PathLike[str] = "default") -> Contract:
    """Return `default`, `exact`, `rl-kernel`, or the contract in a TOML file. Raises `ParityError` on a bad one."""
    name = os.fspath(name_or_file)
    shipped = read_toml(_SHIPPED)["contracts"]
    if name in shipped:
        own = shipped[name]
    elif os.path.exists(name):
        own = {"extends": "default", **read_toml(Path(name))}
        version = own.pop("version", None)
        if type(version) is not int or version != VERSION:
            raise ParityError(f"{name} must start with `version = {VERSION}`; found {version!r}.")
    else:
        raise ParityError(f"No contract is named {name!r}, and it is no file. Shipped: {', '.join(shipped)}.")
    try:
        contract = _build(name, _lineage(own, shipped))
    except ParityError as error:
        raise ParityError(f"In the contract {name}: {error}") from None
    except msgspec.ValidationError as error:
        raise ParityError(f"In the contract {name}: {str(error).replace('$.', '')}.") from None
    if name not in shipped:
        report_loosening(contract, load_contract(own["extends"]))
    return contract


def _lineage(own: dict[str, Any], shipped: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the contracts that `own` extends, starting from the default one, and then `own`."""
    if "extends" not in own:
        return [own]
    return [*_lineage(shipped[choose(own["extends"], shipped, "extends")], shipped), own]


def _build(name: str, lineage: list[dict[str, Any]]) -> Contract:
    cells, overrides = build_cells([msgspec.convert(layer, Changes) for layer in lineage])
    tables = lineage[0]
    for layer in lineage[1:]:
        tables = _merged(tables, {key: value for key, value in layer.items() if key not in Changes.__struct_fields__})
    bitwise = tables["always_bitwise"]
    bitwise = bitwise if isinstance(bitwise, list) else [bitwise]
    completed = {
        "name": name,
        "version": VERSION,
        "cells": {},
        "overrides": {},
        "always_bitwise": [choose(item, INVARIANCES, "always_bitwise") for item in bitwise],
        "metrics": {"status": "applicable", "mode": "tolerance", **tables["metrics"]},
    }
    contract = msgspec.convert(tables | completed, Contract)
    _check_logprob_limits(contract.logprobs)
    return replace(contract, cells=cells, overrides=overrides)


def _merged(base: Any, own: Any, where: str = "") -> Any:
    """Lay `own` over `base`, whose shape it must have."""
    if not isinstance(base, dict):
        if where.startswith(_FIXED) and own != base:
            raise ParityError(f"{where} must be {base!r}, which is what parity computes.")
        if type(base) in (int, float) and not (type(own) in (int, float) and 0 <= own <= sys.float_info.max):
            raise ParityError(f"{where} must be a finite number that is not negative, not {own!r}.")
        return own
    if not isinstance(own, dict):
        raise ParityError(f"{where} must be a table, not {own!r}.")
    merged = dict(base)
    for key, value in own.items():
        if where == "logprobs.strict":
            key = dtype_name(key)
            merged.setdefault(key, dict.fromkeys(base["float32"], float("inf")))
        if key not in merged:
            raise ParityError(f"{where or 'the file'} has the unknown key {key!r}. {suggest(key, base)}")
        merged[key] = _merged(merged[key], value, f"{where}.{key}".lstrip("."))
    return merged


def _check_logprob_limits(limits: LogprobLimits) -> None:
    low, high = limits.clip_low, limits.clip_high
    if not 0 < low <= 1 <= high or low == high:
        raise ParityError(f"logprobs needs 0 < clip_low <= 1 <= clip_high, and they are {low} and {high}.")
    for dtype, strict in limits.strict.items():
        if float("inf") in strict.values():
            raise ParityError(f"logprobs.strict.{dtype} needs all of {', '.join(strict)}.")
    if limits.training["multiplicative_error"] < 1:
        raise ParityError("logprobs.training.multiplicative_error must be at least 1, its value when the sides agree.")
