"""A loaded contract, and how a cell is resolved from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from parity_harness.model.dtypes import dtype_name
from parity_stubs.errors import ParityError, suggest

JUDGMENTS = ("forward_accuracy", "gradient_accuracy", "forward_invariance", "gradient_invariance")

Status = Literal["applicable", "optional", "not_applicable", "out_of_scope"]
Mode = Literal["bitwise", "tolerance", "conditioned"]


@dataclass(frozen=True)
class Cell:
    """The rule for one judgment, op class and dtype.

    `tolerance` allows `atol + rtol * |reference|`; `conditioned` allows `factor` times what rounding could cause.
    """

    status: Status | None = None
    mode: Mode | None = None
    atol: float | None = None
    rtol: float | None = None
    factor: float | None = None
    reason: str | None = None

    @property
    def usable(self) -> bool:
        return self.status in ("applicable", "optional")


@dataclass(frozen=True)
class GapLimits:
    """How much may go unjudged before a pass draws a warning, or is void. contracts.toml explains each."""

    cases_warning: float
    cases_error: float
    regime_warning: float
    regime_error: float
    waived_warning: float
    waived_error: float
    min_reference_share: float
    rounding_factor: float


@dataclass(frozen=True)
class CauseLimits:
    """How sure, and how large, a structured fault in logprobs must be before it is named."""

    significance: float
    shift_gap: float
    lost_mass: float
    temperature_gap: float
    penalty_gap: float
    entropy_gap: float
    row_gap: float
    row_ratio: float


@dataclass(frozen=True)
class EvidenceLimits:
    """How little of a dump may be left to compare before nothing can be said."""

    min_tokens: int
    min_share: float
    max_padding: float


@dataclass(frozen=True)
class LogprobLimits:
    """Limits on trainer-against-sampler aggregates, by profile; `strict` is by dtype as well."""

    clip_low: float
    clip_high: float
    strict: Mapping[str, Mapping[str, float]]
    training: Mapping[str, float]
    causes: CauseLimits
    evidence: EvidenceLimits

    def strict_for(self, dtype: str) -> Mapping[str, float]:
        """Return the strict profile's three limits. A dtype without any is an error, never a default."""
        name = dtype_name(dtype)
        if name not in self.strict:
            raise ParityError(
                f"The contract has no strict logprob limits for {name}, only for {', '.join(self.strict)}."
            )
        return self.strict[name]


@dataclass(frozen=True)
class StepLimits:
    """Limits on two runs of a training step. contracts.toml explains each."""

    float32: float
    half: float
    negligible: float
    inputs: float
    min_cosine: float


@dataclass(frozen=True)
class LawLimits:
    """How large a difference must be to break a law of `vet`. contracts.toml explains each."""

    negligible: float
    slope: float
    half_precision: float


@dataclass(frozen=True)
class Contract:
    """Cells by (judgment, op class, dtype), and the changes to them by (judgment, op class, dtype, architecture)."""

    name: str
    version: int
    cells: Mapping[tuple[str, str, str], Cell] = field(repr=False)
    overrides: Mapping[tuple[str, str, str, str], Mapping[str, Any]] = field(repr=False)
    roles: Mapping[str, tuple[str, str]]
    always_bitwise: frozenset[str]
    edge_eps: float
    metrics: Cell
    gaps: GapLimits
    logprobs: LogprobLimits
    whitening: Mapping[str, float]
    step: StepLimits
    laws: LawLimits

    def cell(self, judgment: str, op_class: str, dtype: str, architecture: str | None = None) -> Cell:
        """Return a cell whatever its status, with any override for `architecture` merged over it."""
        key = (judgment, op_class, dtype_name(dtype))
        if judgment not in JUDGMENTS:
            raise ParityError(f"Unknown judgment {judgment!r}. {suggest(judgment, JUDGMENTS)}")
        if key not in self.cells:
            raise ParityError(f"The contract {self.name} has no cell for {' / '.join(key)}.")
        override = self.overrides.get((*key, architecture or ""))
        return replace(self.cells[key], **override) if override else self.cells[key]

    def resolve(self, judgment: str, op_class: str, dtype: str, architecture: str | None = None) -> Cell:
        """Return the threshold to judge by. A missing or inapplicable cell is an error, never a default."""
        cell = self.cell(judgment, op_class, dtype, architecture)
        if not cell.usable:
            why = f": {cell.reason}" if cell.reason and cell.status == "not_applicable" else ""
            raise ParityError(f"In the contract {self.name}, {judgment} / {op_class} / {dtype} is {cell.status}{why}.")
        return cell
