"""Loads a shipped contract by name, or a user's extension of one from a file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from parity_harness.contract import values
from parity_harness.contract.cells import build_cells
from parity_harness.contract.logprob_limits import read_logprob_limits
from parity_harness.contract.model import INVARIANCES, Cell, Contract
from parity_stubs.errors import ParityError
from parity_stubs.text import read_toml

VERSION = 1
MAX_CELL_ENTRIES = 1000
MAX_OP_CLASSES = 32
_SHIPPED = Path(__file__).with_name("contracts.toml")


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
        return _build(name, _flatten(own, shipped), shipped["default"])
    except ParityError as error:
        raise ParityError(f"In the contract {name}: {error}") from None


def _flatten(own: Mapping[str, Any], shipped: Mapping[str, Any]) -> Mapping[str, Any]:
    if "extends" not in own:
        return own
    base = _flatten(shipped[values.choice(own["extends"], shipped, "extends")], shipped)
    cells = own.get("cells", [])
    if not isinstance(cells, list) or len(cells) > MAX_CELL_ENTRIES:
        raise ParityError(f"cells must be a list of at most {MAX_CELL_ENTRIES} [[cells]] tables.")
    added = values.names(own.get("op_classes", []), "op_classes")
    if len(added) > MAX_OP_CLASSES:
        raise ParityError(f"op_classes may add at most {MAX_OP_CLASSES} names.")
    # A new op class gets only the cells that its own file gives it.
    inherited = [{"op_class": base["op_classes"], **cell} for cell in base["cells"]]
    added = [name for name in dict.fromkeys(added) if name not in base["op_classes"]]
    rest = {key: value for key, value in own.items() if key != "extends"}
    return {**_merge(base, rest), "cells": inherited + cells, "op_classes": base["op_classes"] + added}


def _merge(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return {**base, **{key: _merge(base.get(key), value) for key, value in over.items()}}


def _build(name: str, raw: Mapping[str, Any], default: Mapping[str, Any]) -> Contract:
    values.table(raw, default, "the file")
    for comparison, roles in values.table(raw["roles"], default["roles"], "roles").items():
        if roles != default["roles"][comparison]:
            raise ParityError(f"roles.{comparison} must be {default['roles'][comparison]}, in that order.")
    bitwise = values.names(raw["always_bitwise"], "always_bitwise")
    metrics = values.numbers(raw["metrics"], ("atol", "rtol"), "metrics")
    cells, overrides = build_cells(raw["cells"], raw["op_classes"])
    return Contract(
        name=name,
        version=VERSION,
        cells=cells,
        overrides=overrides,
        roles={comparison: (first, second) for comparison, (first, second) in raw["roles"].items()},
        always_bitwise=frozenset(values.choice(item, INVARIANCES, "always_bitwise") for item in bitwise),
        edge_eps=values.number(raw["edge_eps"], "edge_eps"),
        metrics=Cell("applicable", "tolerance", metrics["atol"], metrics["rtol"]),
        logprobs=read_logprob_limits(raw["logprobs"]),
        whitening=values.numbers(raw["whitening"], default["whitening"], "whitening"),
    )
