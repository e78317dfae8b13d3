"""examples/preflight/recap.toml: every mode passes, and each rule fails alone."""

import json
import shutil
import subprocess
import sys

import pytest

from support import parity
from support.preflight_project import (
    MANIFEST,
    MODES,
    RECAP,
    SMALL_SIZE,
    arguments,
    build_project,
    columns,
    keys,
    only_finding,
    preflight,
    sidecar,
    write_sidecar,
)

PATHS = "data.train_data_paths"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build_project(tmp_path_factory.mktemp("built") / "project", SMALL_SIZE)


@pytest.fixture
def root(built, tmp_path):
    copy = shutil.copytree(built["root"], tmp_path / "project")
    yield copy
    shutil.rmtree(copy)


@pytest.fixture
def launch(built, root):
    def run(*sets, mode="formal", config=root / "config/run.yaml", **variables):
        return preflight(*arguments(config, RECAP, mode, [*MODES[mode], *sets], {**built, "root": root, **variables}))

    return run


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_passes(launch, mode):
    run = launch(mode=mode)
    assert (run.code, run.json["mode"], run.json["warnings"]) == (0, mode, []), run.output


@pytest.mark.slow
def test_the_real_command_reports_values_and_files_at_full_size(tmp_path):
    built = build_project(tmp_path)
    run = parity("preflight", *arguments(built["root"] / "config/run.yaml", RECAP, "c2", MODES["c2"], built))
    assert run.code == 0
    assert run.stdout.endswith("PREFLIGHT: 36 checks, 0 findings\nRESULT: PASS\n")
    assert {"key": "data.num_workers", "configured": 4, "effective": 0, "overridden": True} in run.json["values"]
    manifest, _, train = run.json["files"]
    assert manifest["found"]["merge.total_rows"] == 1_569_879
    facts = {"rows": 1_561_874, "distinct_keys": 1_561_874, "true_count": {"advantage": 468_465}}
    assert train["expected"] == train["found"] == {"sha256": built["train_sha256"], **facts}


def test_neither_torch_nor_hydra_is_imported(built):
    words = arguments(built["root"] / "config/run.yaml", RECAP, "c1", [], built)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "parity_cli", "preflight", *words], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "pyarrow" in imported
    assert not imported & {"torch", "hydra"}


@pytest.mark.parametrize(
    ("mode", "override"),
    [
        ("formal", "actor.model.model_type=openpi"),
        ("formal", "actor.model.model_path=models/gone"),
        ("formal", "actor.model.model_path=/"),
        ("formal", "actor.model.model_path=null"),
        ("formal", "actor.model.model_path=''"),
        ("formal", "actor.fsdp_config.strategy=fsdp2"),
        ("formal", "actor.fsdp_config.sharding_strategy=no_shard"),
        ("formal", "actor.fsdp_config.use_orig_params=true"),
        ("formal", "actor.fsdp_config.use_orig_params='false'"),
        ("formal", "actor.fsdp_config.gradient_checkpointing=false"),
        ("formal", "actor.fsdp_config.gradient_checkpointing='false'"),
        ("formal", "actor.model.openpi.train_expert_only=true"),
        ("formal", "actor.model.openpi.cfgrl_guidance_scale=1.5"),
        ("formal", "actor.model.openpi.cfgrl_guidance_scale=true"),
        ("formal", "actor.model.openpi.unconditional_prob=0.1000001"),
        ("formal", "actor.model.openpi.guidance_type=negative"),
        ("formal", "actor.model.openpi.positive_only_conditional=false"),
        ("formal", "runner.max_epochs=1"),
        ("formal", "cluster.component_placement.actor=0-3"),
        ("formal", "actor.micro_batch_size=0"),
        ("formal", "actor.micro_batch_size='32'"),
        ("formal", "actor.micro_batch_size=0.5"),
        ("formal", "~actor.micro_batch_size"),
        ("formal", "actor.global_batch_size=-3"),
        ("formal", "actor.global_batch_size='512'"),
        ("formal", "actor.global_batch_size=96"),
        ("formal", "data.num_workers=-1"),
        ("formal", "data.advantage_tag=older"),
        ("formal", "data.balance_dataset_weights=1"),
        ("formal", "video.enabled=true"),
        ("formal", "debug.record_cuda_peak=false"),
        ("formal", "~debug.record_cuda_peak"),
        ("formal", f"{PATHS}=[{{dataset_path:models,type:sft}}]"),
        ("formal", f"{PATHS}=[{{dataset_path:models,type:rollout}},{{dataset_path:models,type:sft}}]"),
        ("formal", f"{PATHS}=ab"),
        ("formal", f"~{PATHS}"),
        ("formal", f"{PATHS}.1.dataset_path=datasets/gone"),
        ("formal", f"{PATHS}.0.dataset_path=.."),
        ("c2", "runner.max_steps=2"),
        ("c2", "runner.save_interval=1"),
        ("c2", "data.num_workers=1"),
        ("c3", "runner.max_steps=21"),
        ("c3", "runner.save_interval=10"),
        ("c3", "~runner.save_interval"),
        ("c3_resume", "runner.max_steps=20"),
        ("c3_resume", "runner.save_interval=21"),
        ("c4_matrix", "runner.max_steps=9"),
        ("c4_matrix", "runner.save_interval=1"),
        ("c4_matrix", "actor.global_batch_size=128"),
        ("c4_accumulation", "runner.max_steps=2"),
        ("c4_accumulation", "runner.save_interval=1"),
        ("c4_accumulation", "actor.global_batch_size=256"),
    ],
)
def test_one_bad_value_is_one_finding(launch, mode, override):
    assert only_finding(launch(override, mode=mode))["key"] == override.lstrip("~").partition("=")[0]


def test_the_keys_that_may_be_missing(launch):
    assert launch("~runner.max_epochs", "~video", "~runner.save_interval", mode="c2").code == 0


def test_all_failures_come_at_once(launch, root):
    sidecar(root, "sft").write_bytes(b"not parquet")
    run = launch("video.enabled=true", "data.advantage_tag=older", "actor.model.model_path=/")
    assert keys(run) == ["data.advantage_tag", "video.enabled", "actor.model.model_path", None]
    assert "video.enabled: expected false, found true.\n  Overridden: in the config it is false" in run.stdout


def test_the_config_must_be_a_file_inside_the_root(launch, root, tmp_path):
    outside = shutil.copytree(root / "config", tmp_path / "project-copy")
    assert "a path inside" in only_finding(launch(config=outside / "run.yaml"))["expected"]
    assert launch(config=root / "config/gone.yaml").code == 2
    assert launch(config=root / "config").code == 2


@pytest.mark.parametrize("path", ["../project2/base", "{tmp}/project2/base", "link", "link/../base", "~/base"])
def test_no_path_leaves_the_root(launch, root, tmp_path, monkeypatch, path):
    (tmp_path / "project2/base").mkdir(parents=True)
    (root / "base").mkdir()
    (root / "link").symlink_to(tmp_path / "project2/base")
    monkeypatch.setenv("HOME", str(tmp_path / "project2"))
    finding = only_finding(launch(f"actor.model.model_path='{path.format(tmp=tmp_path)}'"))
    assert finding["expected"] == f"a path inside {root}"


def test_a_path_may_wander_if_it_ends_inside(launch, root, tmp_path):
    (tmp_path / "alias").symlink_to(root)
    assert launch("actor.model.model_path='../project/models/../models/base/'", root=tmp_path / "alias").code == 0


@pytest.mark.parametrize("path", ["held_EVAL", "held_EVAL/", "held_EVAL/.", "innocent", "Eval_link"])
def test_an_evaluation_set_is_refused(launch, root, path):
    (root / "held_EVAL").mkdir()
    (root / "innocent").symlink_to("held_EVAL")
    (root / "Eval_link").symlink_to("models")
    finding = only_finding(launch(f"{PATHS}.1.dataset_path={path}"))
    assert (finding["key"], finding["expected"]) == (f"{PATHS}.1.dataset_path", "a name without 'eval'")


def test_only_the_last_component_is_a_name(launch, root):
    (root / "eval/train").mkdir(parents=True)
    assert launch(f"{PATHS}.1.dataset_path=eval/train").code == 0


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        ('"complete"', '"running"', "status"),
        ("step4000", "step3000", "tag"),
        ("2305", "2304", "merge.total_rows"),
        ("2305", '"2305"', "merge.total_rows"),
        ("443243", "443245", "merge.unified_threshold"),
        ("}}", "}", None),
        ('{"status"', '{"status": "failed", "status"', None),
    ],
)
def test_one_fault_in_the_manifest(launch, root, old, new, field):
    (root / MANIFEST).write_text((root / MANIFEST).read_text().replace(old, new))
    finding = only_finding(launch())
    assert (finding["file"], finding["field"]) == (str(root / MANIFEST), field)


def test_a_missing_data_file(launch, root):
    for file in (root / MANIFEST, sidecar(root, "sft"), sidecar(root, "train")):
        aside = file.rename(root / "aside")
        assert only_finding(launch())["message"] == f"{file}: expected a file, found nothing."
        aside.rename(file)


@pytest.mark.parametrize("split", SMALL_SIZE)
def test_one_fault_in_a_sidecar(launch, root, split):
    rows, true = SMALL_SIZE[split]

    def finding_for(table):
        return only_finding(launch(**{f"{split}_sha256": write_sidecar(root, split, table)}))

    assert only_finding(launch(**{f"{split}_sha256": "1" * 64}))["expected"] == "sha256 " + "1" * 64
    assert finding_for(columns(rows, true - 1))["expected"] == f"{true:,} true in 'advantage'"
    assert finding_for(columns(rows + 1, true))["expected"] == f"{rows:,} rows"
    assert "duplicate" not in finding_for(columns(rows - 1, true))["message"]
    repeated = columns(rows, true)
    for name in ("episode_index", "frame_index"):
        repeated[name][-1] = repeated[name][0]
    assert finding_for(repeated)["found"] == "1 duplicate, such as ({}, {})".format(
        repeated["episode_index"][0], repeated["frame_index"][0]
    )
    sidecar(root, split).write_bytes(sidecar(root, split).read_bytes()[:-100])
    assert only_finding(launch())["expected"] == "a parquet table"


@pytest.mark.parametrize("gpus", ["0,1", "3, 2", "GPU-1a,GPU-2b"])
def test_two_gpus(launch, monkeypatch, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    assert launch(check_gpus="true").code == 0


@pytest.mark.parametrize("gpus", [None, "", "0", "0,0", "0,00", "0,", "0,1,2", "0,1,1", "0,-1", "GPU-1,GPU-1a"])
def test_not_two_gpus(launch, monkeypatch, gpus):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if gpus is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    assert "CUDA_VISIBLE_DEVICES" in only_finding(launch(check_gpus="true"))["found"]


def test_the_gpu_check_says_when_it_was_not_asked_for(launch):
    assert "vars.check_gpus" in json.dumps(launch().json["checks"]["skipped"])


def test_c4_names_its_kinds():
    run = preflight(RECAP, "--rules", RECAP, "--mode", "c4")
    assert run.code == 2
    assert "Choose from: c4_matrix, c4_accumulation." in run.stderr
