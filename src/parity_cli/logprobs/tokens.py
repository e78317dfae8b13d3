"""Picks the active tokens out of a chunk, and refuses those about which nothing can be said."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from parity_cli.readers import MASK, SAMPLER, SEQUENCE, TRAINER, Chunk, Roles
from parity_stubs.errors import ParityError

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

# OpenAI-style servers write -9999 for a logprob that they lack, which bfloat16 rounds to this.
PLACEHOLDER = -9984.0
_OVERFLOW = math.log(np.finfo(np.float32).max)
_LABELS = {
    "step": ("step", "global_step", "rollout_id"),
    "environment": ("env_name", "env", "environment", "task_type", "data_source"),
    "token": ("token_ids", "responses", "completion_ids", "token_id", "tokens"),
    "sequence": SEQUENCE,
}
_STREAMS = ("rl_weights", "ref_kl_weights")
_STEP_IN_PATH = re.compile(r"step_?(\d{1,18})")


@dataclass(frozen=True)
class Active:
    """A chunk's active tokens: where each is in the chunk, and where each row starts among them."""

    chunk: Chunk
    index: Int[np.ndarray, " tokens"]
    starts: Int[np.ndarray, " rows+1"]
    t: Float[np.ndarray, " tokens"]
    q: Float[np.ndarray, " tokens"]
    d: Float[np.ndarray, " tokens"]
    missing: int

    def labels(self, kind: str) -> Sequence[str | None] | str | None:
        """Return each row's step, environment or file, or the one that all rows share."""
        if kind == "file":
            return str(self.chunk.file)
        if kind in self.chunk.scalars:
            return [None if value is None else str(value)[:200] for value in self.chunk.scalars[kind].tolist()]
        steps = _STEP_IN_PATH.findall("/".join(self.chunk.file.parts[-2:])) if kind == "step" else []
        return str(int(steps[-1])) if steps else None


def roles(names: Mapping[str, str], *, masked: bool) -> Roles:
    wanted = {"trainer": TRAINER, "sampler": SAMPLER, **({"mask": MASK} if masked else {})}
    return Roles({**wanted, **_LABELS, **{name: (name,) for name in _STREAMS}}, _STREAMS, tuple(_LABELS), names)


def active_tokens(chunk: Chunk, *, skip_missing: bool) -> Active:
    trainer, sampler = chunk.per_token("trainer"), chunk.per_token("sampler")
    mask = _sampled(chunk, chunk.tokens["mask"] if "mask" in chunk.tokens else np.ones(len(trainer), bool))
    missing = 0
    if skip_missing:
        missing = int(np.count_nonzero(mask & ~(sampler > PLACEHOLDER)))
        mask = mask & (sampler > PLACEHOLDER)
    index = np.flatnonzero(mask)
    t, q = (_checked(chunk, role, side[mask], index) for role, side in (("trainer", trainer), ("sampler", sampler)))
    d = t - q
    if d.max(initial=0) > _OVERFLOW:
        worst = int((d > _OVERFLOW).argmax())
        raise ParityError(
            f"{chunk.place(index[worst])}: exp(trainer - sampler) overflows float32, with the trainer at {t[worst]:g} "
            f"and the sampler at {q[worst]:g}. Check that the mask covers only sampled tokens."
        )
    return Active(chunk, index, np.searchsorted(index, chunk.starts), t, q, d, missing)


def _sampled(chunk: Chunk, mask: Bool[np.ndarray, " tokens"]) -> Bool[np.ndarray, " tokens"]:
    """Leave out, as prime-rl's own mismatch_kl does, the tokens that only its cross-entropy term trains on."""
    if "rl_weights" not in chunk.tokens:
        return mask
    sampled = chunk.tokens["rl_weights"] != 0  # an absent stream is NaN, and means 1
    if "ref_kl_weights" in chunk.tokens:
        sampled |= np.abs(chunk.tokens["ref_kl_weights"]) > 0
    return np.asarray(mask & sampled)


def _checked(
    chunk: Chunk, role: str, values: Float[np.ndarray, " tokens"], index: Int[np.ndarray, " tokens"]
) -> Float[np.ndarray, " tokens"]:
    if values.dtype == bool:
        raise ParityError(f"{chunk.file}: {chunk.fields[role]} should hold logprobs, but holds booleans.")
    wide = values.astype(np.float64, copy=False)
    if wide.min(initial=0) > PLACEHOLDER and wide.max(initial=0) < -PLACEHOLDER:
        return wide
    first = int((~(np.abs(wide) < -PLACEHOLDER)).argmax())
    value = wide[first]
    what = "null or NaN" if np.isnan(value) else f"{value:g}" if np.isinf(value) else f"the placeholder {value:g}"
    remedy = "Mask it, or pass --skip-missing." if role == "sampler" else "Find where it came from, or mask it."
    raise ParityError(f"{chunk.place(index[first])}: {chunk.fields[role]} is {what} on an active token. {remedy}")
