"""Builds a project that examples/preflight/recap.toml passes, and runs preflight in this process."""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from click.testing import CliRunner

from parity_cli.commands.preflight import command
from support import ROOT, Run

RECAP = ROOT / "examples/preflight/recap.toml"
TAG = "recap_v1_step4000_full"
FULL_SIZE = {"sft": (8005, 8005), "train": (1_561_874, 468_465)}  # rows, and true advantages
SMALL_SIZE = {"sft": (805, 805), "train": (1_500, 468)}
MANIFEST = f"logs/recap/advantage/{TAG}_sharded/manifest.json"

# The overrides with which a launcher starts each mode.
MODES = {
    "c1": [],
    "formal": ["runner.max_steps=30000", "runner.save_interval=3000"],
    "c2": ["runner.max_steps=1", "data.num_workers=0"],
    "c3": ["runner.max_steps=20", "runner.save_interval=20"],
    "c3_resume": ["runner.max_steps=21"],
    "c4_matrix": ["runner.max_steps=10", "actor.global_batch_size=64"],
    "c4_accumulation": ["runner.max_steps=1"],
}

CONFIG = f"""\
defaults:
  - model/small@actor.model
  - _self_
cluster:
  component_placement:
    actor: 0-1
runner: {{max_epochs: -1, max_steps: -1, save_interval: -1}}
video: {{enabled: false}}
debug: {{record_cuda_peak: true}}
data:
  num_workers: 4
  advantage_tag: {TAG}
  balance_dataset_weights: true
  train_data_paths:
    - {{dataset_path: datasets/recap_libero10_task0/libero10_task0_sft, type: sft}}
    - {{dataset_path: datasets/recap_libero10_task0/libero10_task0_train, type: rollout}}
actor:
  micro_batch_size: 32
  global_batch_size: 512
  model:
    model_type: cfg_model
    model_path: models/base
    openpi:
      train_expert_only: false
      cfgrl_guidance_scale: 1.0
      unconditional_prob: 1e-1
      guidance_type: positive
  fsdp_config: {{strategy: fsdp, sharding_strategy: full_shard, use_orig_params: false, gradient_checkpointing: true}}
"""


def sidecar(root, split):
    return root / f"datasets/recap_libero10_task0/libero10_task0_{split}/meta/advantages_{TAG}.parquet"


def columns(rows, true):
    order = np.random.default_rng(0).permutation(rows)
    return {
        "episode_index": order // 397,
        "frame_index": order % 397,
        "advantage": np.arange(rows) < true,
        "advantage_continuous": np.random.default_rng(1).normal(size=rows),
    }


def write_sidecar(root, split, table):
    """Write one split's table, and return its hash."""
    file = sidecar(root, split)
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), file)
    return hashlib.sha256(file.read_bytes()).hexdigest()


def build_project(root, sizes=FULL_SIZE):
    """Write the project, and return the variables that it needs."""
    (root / "models/base").mkdir(parents=True)
    (root / "config/model").mkdir(parents=True)
    (root / "config/run.yaml").write_text(CONFIG)
    group = {"model_type": "plain", "openpi": {"train_expert_only": True, "positive_only_conditional": True}}
    (root / "config/model/small.yaml").write_text(yaml.safe_dump(group))
    (root / MANIFEST).parent.mkdir(parents=True)
    merge = {"total_rows": sum(rows for rows, _ in sizes.values()), "unified_threshold": -0.012778498318443243}
    (root / MANIFEST).write_text(json.dumps({"status": "complete", "tag": TAG, "merge": merge}))
    hashes = {f"{split}_sha256": write_sidecar(root, split, columns(*size)) for split, size in sizes.items()}
    variables = {"root": root, **hashes}
    if sizes != FULL_SIZE:  # which the rules have as their defaults
        for split, (rows, true) in sizes.items():
            variables |= {f"{split}_rows": rows, f"{split}_true": true}
    return variables


def arguments(config, rules, mode=None, sets=(), variables=None):
    words = [config, "--rules", rules, *(["--mode", mode] if mode else [])]
    words += [word for text in sets for word in ("--set", text)]
    words += [word for name, value in (variables or {}).items() for word in ("--var", f"{name}={value}")]
    return [str(word) for word in words]


def preflight(*args):
    """As `support.parity("preflight", ...)`, without the cost of a new interpreter."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "result.json")
        done = CliRunner().invoke(
            command, [*map(str, args), "--json", str(file)], standalone_mode=False, catch_exceptions=False
        )
        run = Run(done.return_value, done.stdout, done.stderr, json.loads(file.read_text()))
    assert "parity itself failed" not in run.output, run.output
    assert run.code == {"pass": 0, "fail": 1, "error": 2}[run.json["verdict"]]
    return run


def hold(config, rules, *args, name="run.yaml"):
    """Write a config and a rules file (less its version) in the working folder, and run them."""
    Path(name).write_text(config)
    Path("rules.toml").write_text(f"version = 1\n{rules}")
    return preflight(name, "--rules", "rules.toml", *args)


def rule(*checks):
    return f"[[rule]]\ncheck = {json.dumps(checks)}\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def warnings_of(run):
    return [warning["message"] for warning in run.json["warnings"]]


def keys(run):
    return [finding.get("key") for finding in run.json["findings"]]


def only_finding(run):
    assert run.code == 1, run.output
    assert len(run.json["findings"]) == 1, run.output
    return run.json["findings"][0]
