"""The part of a contract that applies to one run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from parity_harness.contract.model import JUDGMENTS, Cell, Contract
from parity_harness.model.dtypes import FORMATS, dtype_name
from parity_stubs.errors import ParityError

_BITWISE = Cell("applicable", "bitwise")


@dataclass(frozen=True)
class Rules:
    """`cells` are by dtype, then by judgment, for the dtypes that are swept."""

    contract: str
    version: int
    cells: dict[str, dict[str, Cell]]
    always_bitwise: tuple[str, ...]
    edge_eps: float
    metrics: Cell
    roles: dict[str, tuple[str, str]]

    @classmethod
    def of(cls, contract: Contract, op_class: str, requested: Sequence[str], architecture: str | None) -> Rules:
        """Take the mandatory dtypes, any other that the contract covers, and the optional ones that were asked for."""
        asked = {dtype_name(name) for name in requested} | {"float32", "bfloat16"}
        cells = {
            dtype: {judgment: contract.resolve(judgment, op_class, dtype, architecture) for judgment in JUDGMENTS}
            for dtype in FORMATS
            if dtype in asked or contract.cell(JUDGMENTS[0], op_class, dtype, architecture).status == "applicable"
        }
        roles = {name: contract.roles[name] for name in ("accuracy", "invariance")}
        bitwise = tuple(sorted(contract.always_bitwise))
        return cls(contract.name, contract.version, cells, bitwise, contract.edge_eps, contract.metrics, roles)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(self.cells)

    def pair(self, dtype: str, invariance: str | None = None) -> tuple[Cell, Cell]:
        """Return the cells for the value and for the gradient: of accuracy, or of the named invariance."""
        if invariance in self.always_bitwise:
            return _BITWISE, _BITWISE
        if dtype not in self.cells:
            raise ParityError(f"The contract {self.contract} does not cover {dtype}.")
        kind = "invariance" if invariance else "accuracy"
        return self.cells[dtype][f"forward_{kind}"], self.cells[dtype][f"gradient_{kind}"]

    def is_bitwise(self, dtype: str, invariance: str | None = None) -> bool:
        return any(cell.mode == "bitwise" for cell in self.pair(dtype, invariance))
