"""Rows that stand out are named, and healthy rows never are."""

from pathlib import Path

import numpy as np
import pytest

from support.dumps import REAL, named, real, run, write


def odd_rows(*args):
    done = run("logprobs", *args)
    return next((finding for finding in done.json["findings"] if finding.get("cause") == "rows"), None)


def numbers(finding):
    return [entry["row"] for entry in finding["rows"]]


@pytest.mark.parametrize(
    ("name", "pattern", "rows"),
    [
        ("llama_one_bad_system", "context", [8]),
        ("bf16_one_bad_system", "context", [8]),
        ("llama_one_bad_shift", "shift", [8]),
        ("llama_retokenised", "retokenised", [7, 10, 14, 19, 20, 31]),
        ("llama_pack_attention", "packing", [row for row in range(1, 32) if row % 4 != 1]),
    ],
)
def test_real_faults(name, pattern, rows):
    finding = odd_rows(REAL / "engine" / f"{name}.npz")
    assert (finding["pattern"], numbers(finding)) == (pattern, rows)


def test_left_padding():
    assert odd_rows(REAL / "engine" / "llama_left_padding.npz")["pattern"] == "padding"


def test_the_gap_is_placed_where_the_tokens_first_differ():
    finding = odd_rows(REAL / "engine" / "llama_retokenised.npz")
    before, after = (np.load(REAL / "engine" / f"llama_{name}.npz")["token_ids"] for name in ("f16", "retokenised"))
    width = min(before.shape[1], after.shape[1])
    expected = [(before[row - 1, :width] != after[row - 1, :width]).argmax() for row in numbers(finding)]
    assert [entry["position"] for entry in finding["rows"]] == expected


def healthy(rows, width, seed=0):
    """Draw real bfloat16 pairs into rows that run from nearly certain text to hard text."""
    t, q, mask = real("healthy_bf16_long")
    order = np.argsort(-q[mask])
    random = np.random.default_rng(seed)
    ease = np.exp(random.uniform(0, 3, (rows, 1)))
    picks = order[(random.random((rows, width)) ** ease * len(order)).astype(int)]
    return t[mask][picks], q[mask][picks], np.ones((rows, width), bool)


def test_a_few_odd_tokens_in_long_rows_pass():
    t, q, mask = healthy(300, 1000)
    for row, start in enumerate(np.random.default_rng(1).integers(0, 1000, 100)):
        t[row, start : start + row % 5 + 1] -= 2
    assert run("logprobs", write("a.npz", named((t, q, mask)))).code == 0


def test_many_short_rows_pass():
    assert run("logprobs", write("a.npz", named(healthy(10_000, 12)))).code == 0


def test_one_late_step_in_a_dump_larger_than_the_sample():
    t, q, mask = healthy(400, 1000)
    q[333, 960:] = np.tile([-0.1, -1.6], 20)
    t[333, 960:] = np.tile([-1.7, -0.2], 20)
    done = run("logprobs", write("a.npz", named((t, q, mask))), "--html", "page.html")
    [finding] = done.json["findings"]
    assert finding["rows"] == [{"file": "a.npz", "row": 334, "position": 960}]
    assert "The gap along the worst rows" in Path("page.html").read_text()


def test_a_noisier_step_is_not_held_against_a_quieter_one():
    files = [
        write(f"step_{step}.npz", named(real(name))) for step, name in enumerate(["healthy_fp32", "stale_02_bf16"])
    ]
    assert odd_rows(*files) is None


def test_one_file_for_each_row():
    arrays = real("engine/llama_one_bad_system")
    files = [write(f"{row}.npz", named(array[row] for array in arrays)) for row in range(10)]
    assert [entry["file"] for entry in odd_rows(*files)["rows"]] == ["7.npz"]


def test_a_shifted_row_and_a_temperature_are_both_named():
    t, q, mask = real("temperature_09_bf16")
    t[2] = np.roll(t[2], 1)
    findings = run("logprobs", write("a.npz", named((t, q, mask)))).json["findings"]
    assert [finding["cause"] for finding in findings if "cause" in finding] == ["rows", "temperature", "shift"]


def test_a_shift_in_every_row_of_many_steps_is_no_fault_of_rows():
    files = [write(f"step_{step}.npz", named(real("shift"))) for step in range(20)]
    assert odd_rows(*files) is None


def test_tool_output_inside_the_mask():
    t, q, mask = real("engine/llama_f16")
    t[4, 20:40], q[4, 20:40] = -5, 0
    assert odd_rows(write("a.npz", named((t, q, mask))))["pattern"] == "filler"
