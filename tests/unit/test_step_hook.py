"""The sketch, and how samples are found and matched."""

import numpy as np
import pytest
import torch

from parity_cli import load_contract
from parity_cli.step.capture import Capture, Rank
from parity_cli.step.comparable import data_mismatch
from parity_cli.step.hook.samples import find_samples
from parity_cli.step.hook.sketch import BUCKETS, sketch

SEQUENCES = [[5, 6, 7], [8, 9]]


@pytest.mark.parametrize("kind", ["noise", "constant", "column", "element", "opposite chunks"])
def test_a_sketch_estimates_the_distance_in_fixed_space(kind):
    generator = torch.Generator().manual_seed(0)
    tensor = torch.randn(2048, BUCKETS, generator=generator).view(-1, 512)
    change = torch.zeros_like(tensor)
    if kind == "noise":
        change.normal_(generator=generator)
    elif kind == "opposite chunks":
        change[:502], change[502:] = 1, -1
    else:
        change[{"constant": np.s_[:], "column": np.s_[:, 3], "element": np.s_[-1, -1]}[kind]] = 1
    before, after = sketch(tensor), sketch(tensor + change)
    assert before.shape == (1 + BUCKETS,)
    assert before[0].item() == pytest.approx(tensor.double().norm().item(), rel=1e-6)
    assert (after - before)[1:].norm().item() == pytest.approx(change.norm().item(), rel=0.2)


def test_a_sketch_depends_on_the_values_alone():
    tensor = torch.arange(12.0).view(3, 4)
    for same in (tensor.T.contiguous().T, tensor.bfloat16(), tensor.double(), tensor.to_sparse()):
        assert torch.equal(sketch(same), sketch(tensor))
    assert not sketch(torch.empty(0)).any()


@pytest.mark.parametrize(
    "arguments",
    [
        {"input_ids": [[5, 6, 7], [8, 9, 0]], "attention_mask": [[1, 1, 1], [1, 1, 0]]},
        {"attention_mask": [[1, 1, 1], [0, 1, 1]], "input_ids": [[5, 6, 7], [3, 8, 9]]},
        {
            "input_ids": [[5, 6, 7], [3, 8, 9]],
            "attention_mask": [[1, 1, 1], [0, 1, 1]],
            "position_ids": [[0, 1, 2], [0, 0, 1]],
        },
        {"input_ids": [[5, 6, 7, 8, 9]], "position_ids": [[0, 1, 2, 0, 1]]},
        {"tokens": [5, 6, 7, 8, 9], "cu_seqlens": [0, 3, 5]},
    ],
)
def test_sequences_are_found_under_padding_and_packing(arguments):
    batch = {name: torch.tensor(value) for name, value in arguments.items()}
    assert find_samples(batch).sequences == SEQUENCES
    assert find_samples({"batch": batch}).sequences == SEQUENCES


def run(sequences=(), features=()):
    return Capture("a run", [Rank(0, 1, frozenset(), sequences=[*map(tuple, sequences)], features=list(features))])


@pytest.mark.parametrize(
    ("other", "same"),
    [
        ([[8, 9], [5, 6, 7]], True),
        ([[5, 6, 7, 0, 0], [8, 9, 0, 0, 0]], True),
        ([[0, 5, 6, 7], [0, 0, 8, 9]], True),
        ([[5, 6], [8, 9]], True),
        ([[5, 4, 7], [8, 9]], False),
        ([[8, 6, 7], [5, 9]], False),
        ([[5, 6, 7], [5, 6, 7]], False),
        (SEQUENCES * 2, False),
    ],
)
def test_sequences_match_in_any_order_and_padding(other, same):
    assert (data_mismatch(run(SEQUENCES), run(other), load_contract().step) is None) == same


def test_samples_that_are_no_tokens_match_within_rounding():
    rows = torch.randn(6, 3, 4, generator=torch.Generator().manual_seed(0))
    whole, rounded, other = (
        run(features=find_samples({"x": x}).features) for x in (rows, rows.flip(0) * 1.0000001, rows.mT)
    )
    assert data_mismatch(whole, rounded, load_contract().step) is None
    assert "other samples" in data_mismatch(whole, other, load_contract().step)
