"""prime-rl's `selective_log_softmax(logits, index)`: the sampled tokens' logprobs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from parity_harness.case import Array, Case, Expectation, Observation
from parity_harness.draw.scales import Rng, backward_scale, generator, magnitude, pick
from parity_harness.dtypes import round_to
from parity_harness.interface import Field, Interface, with_array
from parity_harness.targets.base import (
    Arguments,
    BadReturn,
    Call,
    Modules,
    Returned,
    Signature,
    Takes,
    Target,
    describe,
    is_tensor,
    left_at_defaults,
    unknown_option,
)
from parity_harness.targets.prime_rl_source import PRIME_RL, find_function
from parity_stubs.tree import Tree

_FUNCTION = "selective_log_softmax"
_FIELDS = (Field("logits", "logits", ("row", "token", "vocab")), Field("index", "token_id", ("row", "token")))
_Shape = tuple[int, int, int]
_REGIMES: dict[str, Callable[[Rng, _Shape], Array]] = {
    "ordinary": lambda rng, shape: 3.0 * rng.standard_normal(shape),
    "flat": lambda rng, shape: pick(rng, (0.0, magnitude(rng, 1e-8, 0.1))) * rng.standard_normal(shape),
    "near_certain": lambda rng, shape: rng.standard_normal(shape) + 20.0 * (rng.random(shape) < 1 / shape[2]),
    "long_tail": lambda rng, shape: magnitude(rng, 5.0, 50.0) * rng.standard_normal(shape),
    "huge_logits": lambda rng, shape: magnitude(rng, 50.0, 1e4) * rng.standard_normal(shape),
    "shifted_up": lambda rng, shape: magnitude(rng, 10.0, 1e4) + rng.standard_normal(shape),
    "shifted_down": lambda rng, shape: -magnitude(rng, 10.0, 1e4) + rng.standard_normal(shape),
    "shifted_rows": lambda rng, shape: 100.0 * rng.standard_normal((*shape[:2], 1)) + rng.standard_normal(shape),
    "banned_words": lambda rng, shape: np.where(rng.random(shape) < 0.3, -np.inf, 3.0 * rng.standard_normal(shape)),
}
_SIZES = ((1, 1, 8), (2, 4, 16), (3, 6, 40))
# Real vocabularies and long sequences, each past the sizes at which kernels chunk.
_LARGE = ((1, 2, 1025), (1, 1, 8193), (1, 2, 32_000), (1, 1, 151_936), (1, 1025, 3), (2, 4097, 2), (1, 131_072, 2))
_UNEVEN = (300, 5000, 151_936)
_PERIOD = 61


class PrimeLogprobs(Target):
    project = PRIME_RL
    op_class = "logprob"
    invariances = ("repeat", "after_others", "padding", "chunking", "strided")
    conditioning = "own"
    outputs = ("logprobs",)

    @classmethod
    def offers(cls, tree: Tree) -> dict[str, Callable[[], Interface]]:
        def read() -> Interface:
            find_function(tree, cls.entry(tree), _FUNCTION)
            return Interface("prime-rl:logprobs", cls.__name__, _FUNCTION, _FIELDS)

        return {"prime-rl:logprobs": read}

    def bind(self, function: Any, modules: Modules, arguments: Arguments | None) -> tuple[Call, Takes]:
        extra = arguments.extra if arguments else {}
        own = list(Signature.of(function).named)[2:]
        for name in extra.keys() - own:
            raise unknown_option(name, own)
        unchecked = left_at_defaults([name for name in own if name not in extra])
        return lambda inputs, _: function(inputs["logits"], inputs["index"], **extra), Takes(unchecked=unchecked)

    def unpack(self, returned: Any) -> Returned:
        if not is_tensor(returned):
            raise BadReturn(f"returns {describe(returned)}, where the trainer needs a tensor of logprobs")
        return Returned(returned[None])

    def seeded_cases(self, seed: int, dtypes: Sequence[str]) -> Iterator[Case]:
        for dtype in dtypes:
            rng = generator(seed, dtype)
            for number, (regime, sizes) in enumerate(itertools.product(_REGIMES, _SIZES)):
                rows, tokens, words = (pick(rng, range(1, size + 1)) for size in sizes)
                case = _draw(rng, regime, (rows, tokens, words + 1), dtype)
                yield replace(case, seed=seed, test_invariances=(number + seed * 5) % 11 == 0)

    def fixed_cases(self, dtypes: Sequence[str]) -> Iterator[Case]:
        for dtype in dtypes:
            rng = generator("fixed", dtype)
            for shape in ((1, 1, 1), (2, 3, 1), (1, 1, 2), (3, 1, 5), (4, 4, 4), (1, 3, 257), (2, 2, 512)):
                yield replace(_draw(rng, "ordinary", shape, dtype), regime="edges", test_invariances=True)
            for rows, tokens, words in _LARGE:
                block = _draw(rng, "ordinary", (rows, min(tokens, _PERIOD), min(words, _PERIOD)), dtype)
                case = self.interface.take(block, "token", np.arange(tokens) % _PERIOD)
                case = self.interface.take(case, "vocab", np.arange(words) % _PERIOD)
                index = case.arrays["index"].copy()
                index[0, 0] = words - 1
                yield replace(with_array(case, "index", index), regime="long")
        for words, rise in itertools.product(_UNEVEN, (8.0, -8.0, 400.0)):
            # Equal blocks would give each chunk of the vocabulary the same maximum, and hide a missing rescale.
            logits = round_to(np.floor(np.linspace(0.0, 16.0, words)) * rise / 16 + np.arange(words) % 3, "float32")
            arrays = {"logits": np.tile(logits, (1, 2, 1)), "index": np.array([[words // 2, words // 7]])}
            yield Case(arrays, {}, "float32", "long", scale=0.75)

    def token_case(self, columns: Mapping[str, Array], dtype: str, regime: str) -> Case:
        first = columns["logits"]
        logits = np.stack([first, first - 1.0, np.zeros_like(first)], axis=-1)[None]
        return Case({"logits": round_to(logits, dtype), "index": np.arange(len(first))[None] % 2}, {}, dtype, regime)

    def own_conditioning(self, case: Case, observation: Observation, cotangent: Array) -> Expectation:
        """Autograd would allow nothing for a near-certain token, yet `logit - logsumexp` rounds at the logit's size."""
        assert observation.value is not None and observation.gradient is not None
        logits, index = np.nan_to_num(case.arrays["logits"].astype(float), neginf=0.0), case.arrays["index"][..., None]
        chosen = np.take_along_axis(logits, index, -1)
        normaliser = np.abs(chosen - observation.value[0, ..., None]) + 1.0
        # The sum over the vocabulary is a long one, and runs in float32 at least.
        normaliser += np.sqrt(logits.shape[-1]) * (case.dtype in ("float64", "float32"))
        is_chosen = np.arange(logits.shape[-1]) == index
        size = np.abs(observation.gradient) + is_chosen * np.abs(cotangent[0, ..., None])
        value_scale = (np.abs(chosen) + normaliser)[None, ..., 0]
        return Expectation(observation, value_scale, size * (np.abs(logits) + normaliser), 0, 2 * abs(case.scale) + 1)


def _draw(rng: Rng, regime: str, shape: _Shape, dtype: str) -> Case:
    logits = _REGIMES[regime](rng, shape)
    index = logits.argmax(-1) if rng.random() < 0.3 else rng.integers(shape[2], size=shape[:2])
    chosen = np.take_along_axis(logits, index[..., None], -1)
    np.put_along_axis(logits, index[..., None], np.where(np.isinf(chosen), 0.0, chosen), -1)
    arrays = {"logits": round_to(logits / (16 if dtype == "float16" else 1), dtype), "index": index}
    return Case(arrays, {}, dtype, regime, scale=backward_scale(rng, dtype))
