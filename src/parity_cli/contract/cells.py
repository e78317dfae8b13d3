"""Turns `[[cells]]` entries into a contract's table. A later entry is merged over the earlier ones."""

import itertools
import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from typing import Annotated, Any, get_args

from msgspec import Meta, Struct

from parity_harness.contract.model import JUDGMENTS, Cell, Mode, Status
from parity_harness.model.dtypes import FORMATS, dtype_name
from parity_stubs.errors import ParityError, suggest

NUMBERS_OF_MODE = {"bitwise": (), "tolerance": ("atol", "rtol"), "conditioned": ("factor",)}

Name = Annotated[str, Meta(min_length=1)]
Number = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Cells = dict[tuple[str, str, str], Cell]
Overrides = dict[tuple[str, str, str, str], dict[str, Any]]


class Entry(Struct, forbid_unknown_fields=True):
    """One `[[cells]]` table. It must name its judgment, so that no gradient cell inherits from a forward one."""

    judgment: Name | Annotated[list[Name], Meta(min_length=1)]
    op_class: Name | Annotated[list[Name], Meta(min_length=1)] = []
    dtype: Name | Annotated[list[Name], Meta(min_length=1)] = []
    architecture: str | None = None
    status: str | None = None
    mode: str | None = None
    atol: Number | None = None
    rtol: Number | None = None
    factor: Number | None = None
    reason: str | None = None


class Changes(Struct):
    """What one contract does to the cells of the one that it extends."""

    extends: str = ""
    op_classes: Name | Annotated[list[Name], Meta(max_length=32)] = []
    cells: Annotated[list[Entry], Meta(max_length=1000)] = []


def choose(value: Any, known: Collection[str], what: str) -> str:
    if not isinstance(value, str) or value not in known:
        raise ParityError(f"{what} cannot be {value!r}. {suggest(str(value), known)}")
    return value


def build_cells(lineage: Sequence[Changes]) -> tuple[Cells, Overrides]:
    cells: Cells = {}
    overrides: Overrides = {}
    op_classes: list[str] = []
    for layer in lineage:
        op_classes += _listed(layer.op_classes)  # a new one gets only the cells that its own file gives it
        for entry in layer.cells:
            _apply(entry, op_classes, cells, overrides)
    for key, cell in cells.items():
        _validate(key, cell)
    for place, changes in overrides.items():
        if place[:3] not in cells:
            raise ParityError(f"the override {' / '.join(place)} has no base cell.")
        _validate(place, replace(cells[place[:3]], **changes))
    return cells, overrides


def _listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


def _apply(entry: Entry, op_classes: list[str], cells: Cells, overrides: Overrides) -> None:
    changes = _changes(entry)
    judgments = {choose(name, JUDGMENTS, "judgment") for name in _listed(entry.judgment)}
    classes = {choose(name, op_classes, "op_class") for name in _listed(entry.op_class) or op_classes}
    dtypes = {dtype_name(name) for name in _listed(entry.dtype) or FORMATS}
    for key in itertools.product(sorted(judgments), sorted(classes), sorted(dtypes)):
        if entry.architecture is None:
            cell = cells[key] = replace(cells.get(key, Cell()), **changes)
        else:
            override = overrides.setdefault((*key, entry.architecture), {})
            override.update(changes)
            cell = replace(cells.get(key, Cell()), **override)
        for name in ("atol", "rtol", "factor"):
            if name in changes and name not in NUMBERS_OF_MODE.get(cell.mode or "", ()):
                raise ParityError(f"{name} has no effect on {' / '.join(key)}, whose mode is {cell.mode}. Set mode.")


def _changes(entry: Entry) -> dict[str, Any]:
    if entry.architecture is not None and not re.fullmatch(r"sm\d+|gfx[0-9a-f]+", entry.architecture):
        raise ParityError(f"architecture must name hardware, such as sm90, not {entry.architecture!r}.")
    changes = {field.name: value for field in fields(Cell) if (value := getattr(entry, field.name)) is not None}
    if not changes:
        raise ParityError("a cell sets nothing. Give it a status, a mode or a tolerance.")
    for name, known in (("status", Status), ("mode", Mode)):
        if name in changes:
            choose(changes[name], get_args(known), name)
    if entry.reason is not None or entry.status == "not_applicable":
        changes["reason"] = (entry.reason or "").strip()
    return changes


def _validate(key: tuple[str, ...], cell: Cell) -> None:
    where = " / ".join(key)
    if cell.status is None:
        raise ParityError(f"{where} has no status.")
    if cell.status == "not_applicable" and not cell.reason:
        raise ParityError(f"{where} is not_applicable, which needs a reason.")
    if key[2] in ("float32", "bfloat16") and cell.status in ("optional", "out_of_scope"):
        raise ParityError(f"{where} cannot be {cell.status}: {key[2]} is mandatory.")
    if not cell.usable:
        return
    if cell.mode is None:
        raise ParityError(f"{where} has no mode.")
    if missing := [name for name in NUMBERS_OF_MODE[cell.mode] if getattr(cell, name) is None]:
        raise ParityError(f"{where} has the mode {cell.mode}, which needs {' and '.join(missing)}.")
