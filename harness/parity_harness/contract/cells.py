"""Turns a contract's list of `[[cells]]` entries into its table. A later entry is merged over the earlier ones."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from parity_harness.contract import values
from parity_harness.contract.model import JUDGMENTS, Cell, Mode, Status
from parity_harness.dtypes import FORMATS, dtype_name
from parity_stubs.errors import ParityError

_SELECTORS = ("judgment", "op_class", "dtype", "architecture")
_NEEDS = {"bitwise": (), "tolerance": ("atol", "rtol"), "conditioned": ("factor",)}
_NUMBERS = ("atol", "rtol", "factor")
_MANDATORY_DTYPES = ("float32", "bfloat16")
_ARCHITECTURE = re.compile(r"sm\d+|gfx[0-9a-f]+")

Cells = dict[tuple[str, str, str], Cell]
Overrides = dict[tuple[str, str, str, str], dict[str, Any]]


def build_cells(entries: Sequence[Any], op_classes: Sequence[str]) -> tuple[Cells, Overrides]:
    cells: Cells = {}
    overrides: Overrides = {}
    for raw in entries:
        entry = values.table(raw, (*_SELECTORS, "status", "mode", "reason", *_NUMBERS), "a cell")
        if not (changes := _changes(entry)):
            raise ParityError("a cell sets nothing. Give it a status, a mode or a tolerance.")
        for key in _selected(entry, op_classes):
            if "architecture" in entry:
                merged = overrides.setdefault((*key, _architecture(entry["architecture"])), {})
                merged.update(changes)
                cell = replace(cells.get(key, Cell()), **merged)
            else:
                cell = cells[key] = replace(cells.get(key, Cell()), **changes)
            if idle := [name for name in _NUMBERS if name in changes and name not in _NEEDS.get(cell.mode or "", ())]:
                raise ParityError(f"{idle[0]} has no effect on {' / '.join(key)}, whose mode is {cell.mode}. Set mode.")
    for key, cell in cells.items():
        _validate(key, cell)
    for (judgment, op_class, dtype, architecture), changes in overrides.items():
        if (base := cells.get((judgment, op_class, dtype))) is None:
            raise ParityError(f"the {architecture} override of {judgment} / {op_class} / {dtype} has no base cell.")
        _validate((judgment, op_class, dtype, architecture), replace(base, **changes))
    return cells, overrides


def _selected(entry: Mapping[str, Any], op_classes: Sequence[str]) -> list[tuple[str, str, str]]:
    if "judgment" not in entry:
        raise ParityError("a cell must name its judgment: gradient cells never inherit from forward cells.")
    axes = []
    for axis, known in (("judgment", JUDGMENTS), ("op_class", op_classes), ("dtype", FORMATS)):
        names = values.names(entry.get(axis, list(known)), axis)
        if not names:
            raise ParityError(f"a cell whose {axis} is an empty list selects nothing.")
        spelled = map(dtype_name, names) if axis == "dtype" else names
        axes.append(dict.fromkeys(values.choice(name, known, axis) for name in spelled))
    return list(itertools.product(axes[0], axes[1], axes[2]))


def _changes(entry: Mapping[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {name: values.number(entry[name], name) for name in _NUMBERS if name in entry}
    for name, known in (("status", Status), ("mode", Mode)):
        if name in entry:
            changes[name] = values.choice(entry[name], get_args(known), name)
    if "reason" in entry or changes.get("status") == "not_applicable":
        if not isinstance(reason := entry.get("reason", ""), str):
            raise ParityError(f"reason must be text, not {reason!r}.")
        changes["reason"] = reason.strip()
    return changes


def _architecture(name: Any) -> str:
    if not isinstance(name, str) or not _ARCHITECTURE.fullmatch(name):
        raise ParityError(f"architecture must name hardware, such as sm90, not {name!r}: no backend has its own cells.")
    return name


def _validate(key: tuple[str, ...], cell: Cell) -> None:
    where = " / ".join(key)
    if cell.status is None:
        raise ParityError(f"{where} has no status.")
    if cell.status == "not_applicable" and not cell.reason:
        raise ParityError(f"{where} is not_applicable, which needs a reason.")
    if key[2] in _MANDATORY_DTYPES and cell.status in ("optional", "out_of_scope"):
        raise ParityError(f"{where} cannot be {cell.status}: {key[2]} is mandatory.")
    if not cell.usable:
        return
    if cell.mode is None:
        raise ParityError(f"{where} has no mode.")
    if missing := [name for name in _NEEDS[cell.mode] if getattr(cell, name) is None]:
        raise ParityError(f"{where} has the mode {cell.mode}, which needs {' and '.join(missing)}.")
