"""preflight reads the trainers' own configs as the trainers do."""

import io
import runpy
import subprocess
import tarfile
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from support.hydra_reference import assert_as_hydra_composes, composed_by_parity
from support.preflight_project import RECAP, keys, preflight, rule


def export(clone, *folders):
    archive = subprocess.run(["git", "-C", clone, "archive", "HEAD", *folders], capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(".", filter="data")


def test_rlinfs_stock_config_fails_on_the_rules_that_it_breaks(rlinf_clone, monkeypatch):
    export(rlinf_clone, "examples/offline_rl/config")
    monkeypatch.delenv("REPO_PATH", raising=False)
    run = preflight("examples/offline_rl/config/cfg_rl_openpi.yaml", "--rules", RECAP, "--mode", "formal")
    assert keys(run) == [
        "actor.fsdp_config.sharding_strategy",
        "runner.max_epochs",
        "cluster.component_placement.actor",
        "data.advantage_tag",
        "debug.record_cuda_peak",
        "data.train_data_paths",
        "actor.model.model_path",
        "data.train_data_paths.0.dataset_path",
        *[None] * 3,  # the manifest and the two sidecars
    ]


@pytest.mark.slow
def test_rlinfs_configs_compose_as_in_hydra(rlinf_clone, monkeypatch, tmp_path):
    export(rlinf_clone, "examples/offline_rl/config")
    monkeypatch.setenv("REPO_PATH", str(tmp_path))
    files = sorted(Path("examples/offline_rl/config").glob("*.yaml"))
    assert len(files) >= 5
    for file in files:
        assert_as_hydra_composes(file)


def test_prime_rls_configs_load(prime_rl_clone):
    export(prime_rl_clone, "configs", "examples")
    files = sorted(Path().glob("*/**/*.toml"))
    assert len(files) >= 60
    Path("rules.toml").write_text("version = 1\n" + rule("len(config) > 0"))
    assert [file for file in files if preflight(file, "--rules", "rules.toml").code] == []


@pytest.mark.slow
def test_verls_config_composes_as_in_hydra(verl_clone):
    export(verl_clone, "verl/trainer/config")
    for overrides in ([], ["model_engine=megatron", "data.train_files=[a,b]", "+ray_kwargs.ray_init.num_gpus=8"]):
        assert_as_hydra_composes(Path("verl/trainer/config/ppo_trainer.yaml"), overrides)


@pytest.mark.slow
def test_nemo_rls_configs_inherit_as_in_nemo_rl(nemo_rl_clone):
    export(nemo_rl_clone, "examples/*.yaml", "nemo_rl/utils/config.py")
    load = runpy.run_path("nemo_rl/utils/config.py")["load_config"]
    files = sorted(Path("examples/configs").rglob("*.yaml"))
    assert len(files) >= 100
    for file in files[::15] + [file for file in files if "_override_:" in file.read_text()]:
        assert composed_by_parity(file) == OmegaConf.to_container(load(file)), file
