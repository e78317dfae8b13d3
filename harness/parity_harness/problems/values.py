"""Functions of numbers of either sign: a critic's loss, or the average of a loss that each token already has."""

from __future__ import annotations

from collections.abc import Sequence

from parity_harness.model.case import Array
from parity_harness.model.dtypes import round_to
from parity_harness.model.interface import Field, Interface
from parity_harness.problems import tokens
from parity_harness.problems.drawing import Rng, magnitude
from parity_harness.problems.losses import TokenLoss

# For each regime, the ranges of the values' size and of how far the predictions have moved from them.
_REGIMES = {
    "on_policy": ((0.3, 3.0), None),
    "tiny_perturb": ((0.3, 3.0), (1e-4, 0.05)),
    "stale": ((0.3, 3.0), (0.1, 2.0)),
    "wide_diff": ((1.0, 30.0), (1.0, 30.0)),
    "tiny_values": ((1e-6, 1e-2), (1e-6, 1e-2)),
    "huge_values": ((30.0, 1e5), (0.1, 1e5)),
}
_TRAINED = ("prediction", "term")
_FLOAT16_LARGEST = 8.0


class ValueLoss(TokenLoss):
    regimes = _REGIMES

    @classmethod
    def fits(cls, interface: Interface) -> bool:
        return not interface.by_role.keys().isdisjoint(_TRAINED) and not interface.outputs

    def draw(self, rng: Rng, fields: Sequence[Field], regime: str, shape: tokens.Shape, dtype: str) -> dict[str, Array]:
        sizes, steps = _REGIMES[regime]
        size = magnitude(rng, *sizes)
        values = size * rng.standard_normal(shape)
        drawn = {
            "value": values,
            "term": values,
            "prediction": values + (magnitude(rng, *steps) * rng.standard_normal(shape) if steps else 0.0),
            "return": values + size * magnitude(rng, 0.01, 2.0) * rng.standard_normal(shape),
        }
        arrays = tokens.draw_tokens(rng, fields, "stale", shape, dtype)
        for field in fields:
            if field.name in arrays and field.role in drawn:
                own = drawn[field.role]
                own = own.clip(-_FLOAT16_LARGEST, _FLOAT16_LARGEST) if dtype == "float16" else own
                arrays[field.name] = tokens.laid_out(field, round_to(own, dtype))
        return arrays


class ValueErrors(ValueLoss):
    """The same, for each token."""

    conditioning = "noise"

    @classmethod
    def fits(cls, interface: Interface) -> bool:
        return not interface.by_role.keys().isdisjoint(_TRAINED)
