"""A folder is read as its trainer wrote it, and no file that may hold data is left out in silence."""

import gzip
from pathlib import Path

import pytest
import torch

from support.dumps import named, real, refused, run, write, write_lines

HEALTHY, FAULTY = named(real("healthy_bf16")), named(real("shift"))


def files_read(*args):
    done = run("logprobs", *args, "--strict")
    return done.code, [group["name"] for group in done.json["by_file"]]


def test_nemo_rls_log_folder():
    dump = write("logs/exp_001/train_data_step1.jsonl", HEALTHY)
    write_lines("logs/exp_001/val_data_step10.jsonl", [{"content": [["u", "a"]], "rewards": [1.0], "idx": 0}])
    write_lines("logs/exp_001/wandb/run/files/summary.json", [{"prev_logprobs": 1}])
    assert files_read("logs") == (0, [str(dump)])


def test_slimes_dump_details():
    dump = write("dump/train_data/3.pt", HEALTHY)
    write("dump/rollout_data/3.pt", {"rollout_log_probs": [[-1.0]]})
    write("dump/rollout_data/eval_3.pt", {"rollout_log_probs": [[-1.0]]})
    write_lines("dump/tokenizer/vocab.json", [{"log_probs": 7}])
    assert files_read("dump") == (0, [str(dump)])


def test_slimes_token_ids_include_the_prompt():
    sample = {"log_probs": [-1, -2], "rollout_log_probs": [-1, -2.5], "loss_masks": [1, 1], "tokens": [5, 6, 7, 8]}
    torch.save({"samples": [sample | {"rollout_log_probs": [-1, -2], "tokens": [1, 2, 3]}, sample]}, "a.pt")
    assert run("logprobs", "a.pt").json["worst_tokens"][0]["token_id"] == 8


def test_a_gzipped_rank_of_an_export():
    write("run/step_1/rank_0.jsonl", HEALTHY)
    Path("run/step_1/rank_1.jsonl.gz").write_bytes(gzip.compress(write("a.jsonl", FAULTY).read_bytes()))
    Path("run/step_1/STABLE").touch()
    assert files_read("run") == (1, ["run/step_1/rank_0.jsonl", "run/step_1/rank_1.jsonl.gz"])


@pytest.mark.parametrize("first", ["a.npz", "train_data_step1.jsonl"])
@pytest.mark.parametrize("second", ["z.json", "z.parquet"])
def test_data_of_another_format_is_read_and_settings_are_not(first, second):
    files = [write(f"run/{first}", HEALTHY), write(f"run/{second}", FAULTY)]
    Path("run/config.json").write_text('{"calculate_log_probs": true}')
    Path("run/metrics.csv").write_text("step,actor/log_probs\n1,-0.5\n")
    Path("run/train.log").write_text("trainer_logprobs")
    assert files_read("run") == (1, list(map(str, files)))


@pytest.mark.parametrize("name", ["b.pkl", "b.jsonl.zst", "b.jsonl.1", "b.json", "b.csv"])
def test_a_file_that_cannot_be_read_is_named(name):
    write("run/a.npz", HEALTHY)
    Path("run", name).write_text('{"trainer_logprobs": [-1, ')
    done = run("logprobs", "run")
    assert f"Passed over 1 file that may hold data: run/{name}." in done.json["warnings"][0]["message"]
    assert name in refused("logprobs", f"run/{name}")
