"""Installed outside the checkout, from a wheel and from a git URL. The dependencies are the test environment's."""

import json
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, upstreams

PACKAGED = ("src", "harness", "stubs")


@pytest.fixture
def source(tmp_path):
    """Commit a copy of the project, so that a file which .gitignore hides is missed here as it would be in a clone."""
    copy = upstreams.Upstream(tmp_path / "source")
    for folder in PACKAGED:
        shutil.copytree(ROOT / folder, copy.path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, copy.path)
    copy.commit("Copy the project")
    return copy


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(spec):
    """Make an environment that sees the test environment's packages, but not its editable install of the checkout."""
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    (packages,) = Path("env").resolve().glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"]
    run("env/bin/python", "-m", "pip", "install", *offline, spec)
    return packages


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_is_whole_and_passes(kind, source, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if kind == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", source.path)
        spec = f"./dist/{os.listdir('dist')[0]}"
    else:
        spec = f"git+{source.url}@{source.head}"
    packages = install(spec)
    for folder in (source.path / folder for folder in PACKAGED):
        files = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
        assert [file for file in files if not (packages / file).is_file()] == []

    report = run("env/bin/parity", "check", "--json", "-")
    assert (json.loads(report)["verdict"], json.loads(report)["upstream"]["source"]) == ("pass", "recording")
    assert str(packages / "composer_loss") in report

    run("env/bin/parity", "init", "--workflow", "--upstream-repo", upstreams.prime_rl("upstream").path)
    assert f'PARITY_INSTALL: "{spec}"' in Path(".github/workflows/parity.yml").read_text()
