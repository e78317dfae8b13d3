"""Version 1 of recordings and counterexamples. It is released, so nothing here may change."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from msgspec import Struct


class Origin(Struct):
    project: str
    source: Literal["git", "path", "recording"]
    location: str
    rev: str | None = None
    commit: str | None = None


class Option(Struct):
    name: str
    kind: Literal["float", "int", "bool", "choice", "other"]
    default: Any = None
    required: bool = False
    unread: str | None = None
    nullable: bool = False
    choices: tuple[Any, ...] = ()
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None


class Field(Struct):
    name: str
    role: str
    axes: tuple[str, ...] = ("token",)
    optional: bool = False
    integer: bool = False


class Interface(Struct):
    target: str
    family: str
    function: str
    fields: tuple[Field, ...]
    options: tuple[Option, ...] = ()
    parameters: tuple[str, ...] = ()
    config: str | None = None
    unchecked: tuple[str, ...] = ()


class Cell(Struct):
    status: str | None = None
    mode: str | None = None
    atol: float | None = None
    rtol: float | None = None
    factor: float | None = None
    reason: str | None = None


class Rules(Struct):
    contract: str
    version: int
    cells: dict[str, dict[str, Cell]]
    always_bitwise: tuple[str, ...]
    edge_eps: float
    metrics: Cell
    roles: dict[str, tuple[str, str]]


class Case(Struct):
    arrays: dict[str, np.ndarray]
    options: dict[str, Any]
    dtype: str
    regime: str
    seed: int = 0
    scale: float = 1.0
    packed: tuple[int, ...] = ()
    probe: str = ""
    test_invariances: bool = False


class Note(Struct):
    kind: str
    subject: str
    message: str


class Observation(Struct):
    value: np.ndarray | None = None
    gradient: np.ndarray | None = None
    metrics: dict[str, np.ndarray] = {}
    edited: tuple[str, ...] = ()
    error: str | None = None
    notes: tuple[Note, ...] = ()
    form: str = ""
    dtype: str = ""
    where: tuple[str, int] | None = None


class Expectation(Struct):
    observation: Observation
    value_scale: np.ndarray | None = None
    gradient_scale: np.ndarray | None = None
    terms: int = 0
    floor: float = 1.0


class Answer(Struct):
    case: Case
    expectation: Expectation
    native: Observation | None = None
    keeps: tuple[str, ...] = ()


class Recording(Struct):
    origin: Origin
    interface: Interface
    seeds: int
    dtypes: tuple[str, ...]
    hashes: dict[str, str]
    versions: dict[str, str]
    narrows: bool


class Counterexample(Struct):
    origin: Origin
    interface: Interface
    rules: Rules
    answer: Answer
    check: str = ""
    before: tuple[Case, ...] = ()
    repeats: int = 1
    narrows: bool = False
    adapter: str = ""
    adapter_root: str | None = None
    extra: dict[str, Any] = {}
    as_trainer: tuple[str, ...] | None = None
