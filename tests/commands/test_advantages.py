"""`parity advantages`. advantages.json is real output of verl 0.9.1's REINFORCE++."""

import json
from pathlib import Path

import numpy as np
import pytest

from parity_harness.model.dtypes import round_to
from support.dumps import REAL, refused, run, warned, write

VERL = json.loads((REAL.parent / "advantages.json").read_text())
TASKS = ("induction", "deduction", "abduction")


def columns(kind="advantages_per_task", rows=range(6), **changes):
    whole = {"task_type": VERL["task"], "advantages": VERL[kind], "response_mask": VERL["response_mask"]} | changes
    return {name: [cells[row] for row in rows] for name, cells in whole.items()}


def parts(names=TASKS, kind="advantages_per_task", **changes):
    return [write(f"{name}.parquet", columns(kind, (2 * i, 2 * i + 1), **changes)) for i, name in enumerate(names)]


def causes(done):
    return [finding["cause"] for finding in done.json["findings"]]


def whiten(values, ddof=1):
    return (values - values.mean()) / np.sqrt(values.var(ddof=ddof) + 1e-8)


def batch(path, *tasks):
    values = np.concatenate(tasks)
    labels = [name for name, rows in zip(TASKS, tasks, strict=False) for _ in rows]
    return write(path, {"task_type": labels, "advantages": values, "response_mask": np.ones(values.shape, bool)})


def returns(seed, shape=(8, 16)):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv", "npz", "pt"])
@pytest.mark.parametrize(("kind", "expected"), [("per_task", []), ("pooled", ["pooled"])])
def test_verls_own_output(suffix, kind, expected):
    done = run("advantages", write(f"batch.{suffix}", columns(f"advantages_{kind}")))
    assert (done.code, causes(done)) == (len(expected), expected)
    assert [task["task"] for task in done.json["tasks"]] == list(TASKS)
    for task in done.json["tasks"]:
        stats = VERL[f"stats_{kind}"][task["task"]]
        assert (task["rows"], task["tokens"]) == (2, 5)
        assert (task["mean"], task["deviation"]) == pytest.approx((stats["mean"], stats["std_sample"]), abs=1e-6)


def test_pooling_shows_across_files():
    assert causes(run("advantages", *parts(kind="advantages_pooled"))) == ["pooled"]


def test_raw_returns_fail_without_blaming_the_pool():
    assert causes(run("advantages", write("batch.parquet", columns("returns")))) == ["not_whitened"] * 3


@pytest.mark.parametrize("wrong", [lambda values: values * 1.01, lambda values: values + 0.005])
def test_the_mean_and_the_deviation_each_decide(wrong):
    done = run("advantages", batch("batch.npz", whiten(returns(0)), wrong(whiten(returns(1)))))
    assert [finding["task"] for finding in done.json["findings"]] == ["deduction"]


def test_pooling_shows_when_the_tasks_are_alike():
    pooled = whiten(returns(0, (600, 100)))
    assert causes(run("advantages", batch("batch.npz", *np.split(pooled, 3)))) == ["pooled"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("ddof", [0, 1])
def test_rounding_and_either_variance_pass(dtype, ddof):
    tasks = [round_to(whiten(returns(seed, (2, 3)), ddof), dtype) for seed in range(3)]
    assert run("advantages", batch("batch.npz", *tasks)).code == 0


def test_the_tolerance_is_the_contracts():
    file = batch("batch.npz", whiten(returns(0)) + 0.005)
    Path("mine.toml").write_text("version = 1\nwhitening.float32 = 0.01")
    assert (run("advantages", file).code, run("advantages", file, "--contract", "mine.toml").code) == (1, 0)


def test_masked_tokens_are_ignored_and_active_ones_must_be_finite():
    values = np.where(VERL["response_mask"], VERL["advantages_per_task"], np.nan)
    assert run("advantages", write("batch.parquet", columns(advantages=values))).code == 0
    values[3, 1] = np.nan
    message = refused("advantages", write("batch.parquet", columns(advantages=values)))
    assert message.startswith("batch.parquet, row 4, position 1: advantages is null or NaN")


def test_zeros_prove_nothing():
    done = run("advantages", batch("batch.npz", whiten(returns(0)), np.zeros((2, 16))))
    assert (done.code, done.json["tasks"][1]["status"]) == (0, "all zero")
    assert "deduction was not judged" in done.json["warnings"][0]["message"]
    assert "Nothing can be said" in refused("advantages", batch("batch.npz", np.zeros((2, 16))))


def test_a_task_may_span_steps_or_shards():
    steps = [batch(f"step_{n}.npz", whiten(returns(n, (2 + n, 2))), whiten(returns(9, (3 - n, 2)))) for n in (0, 1)]
    done = run("advantages", *steps)
    assert (done.code, done.json["one_file_per_task"]) == (0, False)
    shards = [batch(f"shard_{n}.npz", half) for n, half in enumerate(np.split(whiten(returns(0)), 2))]
    assert run("advantages", *shards).code == 0
    assert run("advantages", shards[0]).code == 1


@pytest.mark.parametrize("names", [TASKS, [f"train_{task}_0" for task in TASKS], "abc"])
def test_a_row_of_another_task_is_named(names):
    assert run("advantages", *parts(names)).code == 0
    labels = [*VERL["task"][:2], "induction", *VERL["task"][3:]]
    findings = run("advantages", *parts(names, task_type=labels)).json["findings"]
    [stray] = [finding for finding in findings if finding["cause"] == "stray_rows"]
    assert stray["message"] == f"1 row is of the task induction, in the file of deduction: {names[1]}.parquet, row 1."


def test_swapped_files_are_caught_by_their_names():
    files = parts(["deduction", "induction", "abduction"])
    assert causes(run("advantages", *files)) == ["stray_rows"] * 2
    assert run("advantages", *files, "--mixed").code == 0


def test_one_file_is_mixed_unless_told_otherwise():
    file = write("induction_run.parquet", columns())
    assert run("advantages", file).code == 0
    assert causes(run("advantages", file, "--per-task")) == ["stray_rows"] * 2


@pytest.mark.parametrize(
    ("joined", "expected"),
    [
        (columns(rows=[5, 0, 3, 1, 2, 4]), []),
        (columns(rows=[0, 1, 2, 4, 5]), [("lost_rows", "deduction.parquet", [2])]),
        (columns(rows=[0, 1, 2, 3, 4, 5, 0]), [("extra_rows", "all.jsonl", [7])]),
        (columns(rows=[0, 0, 2, 3, 4, 5]), [("lost_rows", "induction.parquet", [2]), ("extra_rows", "all.jsonl", [2])]),
        (
            columns(task_type=[*VERL["task"][:5], "induction"]),
            [("lost_rows", "abduction.parquet", [2]), ("extra_rows", "all.jsonl", [6])],
        ),
    ],
)
def test_a_concatenation_against_its_parts(joined, expected):
    done = run("advantages", *parts(), "--concatenated", write("all.jsonl", joined))
    assert [(finding["cause"], finding["file"], finding["rows"]) for finding in done.json["findings"]] == expected


def test_a_concatenation_may_be_padded_further_but_not_whitened_again():
    wider = {name: np.pad(cells, ((0, 0), (0, 4))) for name, cells in columns().items() if name != "task_type"}
    assert run("advantages", *parts(), "--concatenated", write("all.parquet", columns(**wider))).code == 0
    again = write("all.parquet", columns("advantages_pooled"))
    assert run("advantages", ".", "--concatenated", again).code == 1


def test_the_users_own_names_and_numbered_tasks():
    renamed = dict(zip(("source", "adv", "keep"), columns(task_type=[0, 0, 1, 1, 2, 2]).values(), strict=True))
    file = write("batch.safetensors", renamed)
    assert "--field task=NAME" in refused("advantages", file)
    done = run("advantages", file, "--field", "task=source", "--field", "advantages=adv", "--field", "mask=keep")
    assert (done.code, [task["task"] for task in done.json["tasks"]]) == (0, ["0", "1", "2"])


@pytest.mark.parametrize("label", [None, " "])
def test_a_row_without_a_task(label):
    file = write("batch.parquet", columns(task_type=[*VERL["task"][:5], label]))
    assert "row 6: task_type is empty" in refused("advantages", file)


def test_two_spellings_of_a_task_are_pointed_out():
    done = run("advantages", write("batch.parquet", columns(task_type=[*VERL["task"][:5], "Abduction"])))
    assert "'abduction' and 'Abduction' count as two tasks" in done.json["warnings"][0]["message"]


def test_one_task_label_cannot_show_pooling():
    file = write("train.parquet", columns("advantages_pooled", task_type=["train"] * 6))
    assert "whitening over the pool would pass too" in warned(run("advantages", file))
    assert run("advantages", file, "--per-task", "--strict").code == 0


def test_a_table_with_a_token_a_row():
    flat = {name: np.ravel(cells) for name, cells in columns("advantages_pooled").items()}
    done = run("advantages", write("batch.parquet", flat | {"task_type": np.repeat(VERL["task"], 3).tolist()}))
    assert (causes(done), done.json["pool"]["tokens"]) == (["pooled"], 15)


def test_many_faulty_tasks_fit_one_screen():
    rows = {"task_type": np.arange(50), "advantages": returns(0, (50, 4)) + 3, "response_mask": np.ones((50, 4))}
    done = run("advantages", write("batch.npz", rows))
    assert len(done.stdout.splitlines()) <= 22
    assert len(done.json["findings"][-1]["tasks"]) == 45


def test_too_many_tasks():
    rows = {"task_type": np.arange(1001), "advantages": np.ones((1001, 2)), "response_mask": np.ones((1001, 2))}
    assert "over 1,000 tasks" in refused("advantages", write("batch.npz", rows))
