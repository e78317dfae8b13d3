"""The floating-point formats, without torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from parity_stubs.errors import ParityError

if TYPE_CHECKING:
    from jaxtyping import Float


@dataclass(frozen=True)
class Format:
    """The spacing of numbers at 1, and the smallest normal number."""

    eps: float
    tiny: float


FORMATS = {
    "float64": Format(2.0**-52, 2.0**-1022),
    "float32": Format(2.0**-23, 2.0**-126),
    "bfloat16": Format(2.0**-7, 2.0**-126),
    "float16": Format(2.0**-10, 2.0**-14),
}
_ALIASES = {"fp64": "float64", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def dtype_name(name: str) -> str:
    """Return the full name for a spelling such as `bf16` or `torch.float32`."""
    plain = name.strip().lower().removeprefix("torch.")
    plain = _ALIASES.get(plain, plain)
    if plain.startswith(("float8", "fp8")):
        raise ParityError(f"{name} is out of scope: no contract covers float8.")
    if plain not in FORMATS:
        raise ParityError(f"Unknown dtype {name!r}. Choose from: {', '.join(FORMATS)}.")
    return plain


def grid(dtype: str) -> str:
    """Return the format that a case's inputs are rounded to.

    float64 cases hold float32 numbers, so that they stay valid for an adapter that casts down.
    """
    return "float32" if dtype == "float64" else dtype


def round_to(values: Float[np.ndarray, "*shape"], dtype: str) -> Float[np.ndarray, "*shape"]:
    """Round to the nearest inputs of a `dtype` case, and return them as float32."""
    if dtype == "float16":
        return values.astype(np.float16).astype(np.float32)
    single = values.astype(np.float32)
    if dtype != "bfloat16":
        return single
    bits = single.view(np.uint32)
    rounded = ((bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) & np.uint32(0xFFFF0000)).astype(np.uint32)
    return np.where(np.isnan(single), single, rounded.view(np.float32))  # a NaN's payload may carry into its sign
