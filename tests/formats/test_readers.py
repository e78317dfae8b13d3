"""Every format and trainer gives the same rows."""

import codecs
import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from parity_cli.readers import MASK, SAMPLER, TRAINER, arrays, read_rows
from parity_stubs.errors import ParityError
from support.dumps import PRIME_RL, REAL, SUFFIXES, named, real, records, refused, run, write, write_lines

NAMES = {
    "prime-rl": PRIME_RL,
    "verl": ("old_log_probs", "rollout_log_probs", "response_mask"),
    "TRL": ("old_per_token_logps", "sampling_per_token_logps", "completion_mask"),
    "slime": ("log_probs", "rollout_log_probs", "loss_masks"),
    "typed": ("Trainer_Logprobs", "INFERENCE_LOGPROBS", " loss_mask "),
}
WANTED = {"trainer": TRAINER, "sampler": SAMPLER, "mask": MASK}
DUMP = real("top_p_095")


def result(*args):
    done = run("logprobs", *args)
    return done.code, done.json["cause"], done.json["aggregates"]


@functools.cache
def clean():
    code, cause, aggregates = result(REAL / "top_p_095.npz")
    return code, cause, pytest.approx(aggregates, rel=1e-12)


def ragged():
    ends = [np.flatnonzero(row)[-1] + 1 for row in DUMP[2]]
    return [[row[:end] for row, end in zip(array, ends, strict=True)] for array in DUMP]


@pytest.mark.parametrize(("suffix", "trainer"), list(zip(SUFFIXES, itertools.cycle(NAMES))))
def test_padded(suffix, trainer):
    assert result(write(f"a b é.{suffix}", named(DUMP, NAMES[trainer]))) == clean()


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "pt"])
def test_ragged(suffix):
    assert result(write(f"a.{suffix}", named(ragged()))) == clean()


@pytest.mark.parametrize("suffix", ["npz", "safetensors", "pt"])
@pytest.mark.parametrize("marks", [None, "lengths", "cu_seqlens"])
def test_rows_end_to_end(suffix, marks):
    columns = named([np.concatenate(rows) for rows in ragged()])
    lengths = np.array([len(row) for row in ragged()[0]])
    if marks:
        columns[marks] = lengths if marks == "lengths" else np.cumsum([0, *lengths])
    file = write(f"a.{suffix}", columns)
    assert result(file) == clean()
    assert len(list(read_rows(file, WANTED))) == (16 if marks else 1)


def test_a_very_long_row_comes_in_pieces(monkeypatch):
    file = write("a.npz", named([array.ravel() for array in DUMP]))
    whole = run("logprobs", file).json
    monkeypatch.setattr(arrays, "MAX_ROW_TOKENS", 100)
    monkeypatch.setattr(arrays, "CHUNK_TOKENS", 100)
    pieces = run("logprobs", file).json
    assert result(file) == clean()
    assert (pieces["rows"], pieces["worst_tokens"]) == (1, whole["worst_tokens"])


@pytest.mark.parametrize(
    "saved",
    [
        np.asfortranarray,
        lambda array: array.astype(">f8"),
        lambda array: array[..., None],
        lambda array: array[:, None],
    ],
)
def test_other_layouts_of_an_array(saved):
    np.savez_compressed("a.npz", **named(map(saved, DUMP)))
    assert result("a.npz") == clean()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_tensors(dtype):
    tensors = named([torch.tensor(array).to(dtype) for array in DUMP])
    save_file(tensors, "a.safetensors")
    torch.save({name: tensor.requires_grad_() for name, tensor in tensors.items()}, "a.pt")
    widened = write("a.npz", {name: tensor.detach().float().numpy() for name, tensor in tensors.items()})
    assert result("a.safetensors") == result("a.pt") == result(widened)


@pytest.mark.parametrize("kind", [pa.large_list(pa.float32()), pa.list_(pa.float32(), DUMP[0].shape[1])])
def test_parquet_list_types_and_row_groups(kind):
    columns = {name: pa.array(array.astype(float).tolist(), kind) for name, array in named(DUMP).items()}
    extras = {"env_name": pa.array(["a", "b"] * 8).dictionary_encode(), "step": [{"odd": 1}] * 16}
    pq.write_table(pa.table(columns | extras), "a.parquet", row_group_size=5)
    assert result("a.parquet") == clean()
    assert [row.number for row in read_rows(Path("a.parquet"), WANTED)] == list(range(1, 17))


def test_slimes_train_data():
    rows = [named(map(torch.tensor, row), NAMES["slime"]) for row in zip(*ragged(), strict=True)]
    samples = [{**row, "tokens": torch.arange(999), "responses": "text", "ref_log_probs": None} for row in rows]
    torch.save({"format_version": 2, "rollout_id": 7, "rank": 0, "samples": samples, "dp_shards": [{}]}, "7.pt")
    assert result("7.pt") == clean()
    assert [step["name"] for step in run("logprobs", "7.pt").json["by_step"]] == ["7"]


def test_nemo_rls_wrapping_masks_and_bare_nan():
    rows = [
        {
            "idx": index,
            "prev_logprobs": [[float("nan"), *t.tolist()]],
            "generation_logprobs": [[0.0, *q.tolist()]],
            "token_loss_mask": [[1, *mask.astype(int).tolist()]],
            "sample_loss_mask": [1.0],
            "content": [["a prompt", "an answer"]],
        }
        for index, (t, q, mask) in enumerate(zip(*DUMP, strict=True))
    ]
    rows.append({**rows[0], "prev_logprobs": rows[1]["prev_logprobs"], "sample_loss_mask": [0.0]})
    file = write_lines("train_data_step12.jsonl", rows)
    assert result(file) == clean()
    assert [step["name"] for step in run("logprobs", file).json["by_step"]] == ["12"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_trls_tool_mask(suffix):
    t, q, mask = DUMP
    columns = named((t, q, np.ones_like(mask)), NAMES["TRL"]) | {"tool_mask": mask.astype(np.int64)}
    assert result(write(f"a.{suffix}", columns)) == clean()


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: codecs.BOM_UTF8 + b"\r\n" + data.replace(b"\n", b"\n\n  \n"),
        lambda data: data.rstrip(),
    ],
)
def test_jsonl_as_people_save_it(saved):
    Path("A.JSONL").write_bytes(saved(write("clean.jsonl", named(DUMP)).read_bytes()))
    assert result("A.JSONL") == clean()


def test_an_export_folder_skips_unfinished_steps_and_says_so():
    write("run/token_exports/step_1/rank_0.jsonl", named(DUMP))
    write("run/rollouts/step_1/train_rollouts.jsonl", {"text": ["unrelated"]})
    Path("run/token_exports/step_2").mkdir()
    Path("run/token_exports/step_2/rank_0.jsonl").write_text('{"half a li')
    assert "Skipped 2 unfinished steps" in refused("logprobs", "run")
    Path("run/token_exports/step_1/STABLE").touch()
    assert result("run") == result("run/token_exports/step_1") == clean()
    warning = run("logprobs", "run").json["warnings"][0]["message"]
    assert warning == "Skipped 1 unfinished step, with no STABLE file: run/token_exports/step_2."


def test_a_file_reached_twice_counts_once():
    file = write("dumps/a.npz", named(DUMP))
    Path("dumps/loop").symlink_to(".")
    Path("dumps/config.json").write_text("{}")
    assert result("dumps", file, file.resolve()) == clean()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_ambiguity_lists_the_fields_and_the_user_settles_it(suffix):
    file = write(f"a.{suffix}", named(DUMP, NAMES["verl"]) | {"log_probs": DUMP[1]})
    message = refused("logprobs", file)
    assert "ambiguous: it could be old_log_probs or log_probs" in message
    assert all(name in message.partition("Fields found")[2] for name in (*NAMES["verl"], "log_probs"))
    assert result(file, "--field", "trainer=old_log_probs") == clean()


def test_the_users_own_names():
    file = write("a.npz", named(DUMP, "tqm"))
    assert "--field trainer=NAME. Fields found: t, q, m." in refused("logprobs", file)
    sides = ("--field", "trainer=t", "--field", "sampler=q")
    assert result(file, *sides, "--field", "mask=m") == clean()
    message = refused("logprobs", file, *sides)
    assert "found no mask field" in message and "--no-mask" in message
    assert "expected nope" in refused("logprobs", file, *sides, "--field", "mask=m", "--field", "step=nope")
    assert "cannot be both" in refused("logprobs", file, *sides, "--field", "mask=t")
    assert "Did you mean 'trainer'" in refused("logprobs", file, "--field", "trainr=t")


def test_rows_of_sampled_tokens_need_no_mask():
    t, q, mask = DUMP
    columns = named([[row[on] for row, on in zip(side, mask, strict=True)] for side in (t, q)], PRIME_RL[:2])
    assert result(write("a.parquet", columns), "--no-mask") == clean()


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "pt"])
def test_read_rows(suffix):
    columns = {"log_probs": [[-1.0, -2.0], [-3.0]], "loss_masks": [[1, 0], [1]], "task": ["a", "b"], "r": [0.5, 2.0]}
    wanted = {"trainer": TRAINER, "mask": MASK, "task": ["task"], "reward": ["reward"], "absent": ["absent"]}
    rows = list(read_rows(write(f"a.{suffix}", columns), wanted, optional=["absent"], names={"reward": "r"}))
    assert [(row.number, {role: value.tolist() for role, value in row.values.items()}) for row in rows] == [
        (1, {"trainer": [-1, -2], "mask": [True, False], "task": "a", "reward": 0.5}),
        (2, {"trainer": [-3], "mask": [True], "task": "b", "reward": 2}),
    ]
    assert rows[0].values["mask"].dtype == bool


def test_read_rows_leaves_out_an_optional_stream_where_it_is_null_or_absent():
    base = records(named(([[-1.0]], [[-1.0]], [[True]])))[0]
    file = write_lines("a.jsonl", [{**base, "w": [None]}, {**base, "w": [2]}, {**base, "w": None}, base])
    rows = read_rows(file, WANTED | {"w": ["w"]}, optional=["w"])
    assert ["w" in row.values for row in rows] == [False, True, False, False]
    Path("b.json").write_text(json.dumps({**base, "w": None}))
    with pytest.raises(ParityError, match="row 1: w is null"):
        list(read_rows(Path("b.json"), WANTED | {"w": ["w"]}))
