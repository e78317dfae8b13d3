"""Fixtures for every test. `support` has the plain helpers."""

import os
from pathlib import Path

import pytest

_REPOSITORIES = {
    name: os.environ.get(name)
    for name in ("PRIME_RL_REPO", "VERL_REPO", "RLINF_REPO", "NEMO_RL_REPO", "VERL_WHEELS", "TRAINERS_VENV")
}


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Run in an empty folder, with a cache of its own, and with no way to reach the real upstreams by default."""
    for name in list(os.environ):
        if name.startswith(("GITHUB_", "PARITY_", "GIT_")) or name == "WORK":
            monkeypatch.delenv(name)
    monkeypatch.setenv("PARITY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PRIME_RL_REPO", str(tmp_path / "no-prime-rl"))
    monkeypatch.setenv("VERL_REPO", str(tmp_path / "no-verl"))
    monkeypatch.chdir(tmp_path)


def _real(variable, what):
    value = _REPOSITORIES[variable]
    if not value or not Path(value).is_dir():
        pytest.skip(f"needs {what}: set {variable}")
    return Path(value).resolve()


@pytest.fixture(scope="session")
def prime_rl_clone():
    return _real("PRIME_RL_REPO", "a local clone of prime-rl")


@pytest.fixture(scope="session")
def verl_clone():
    return _real("VERL_REPO", "a local clone of verl")


@pytest.fixture(scope="session")
def nemo_rl_clone():
    return _real("NEMO_RL_REPO", "a local clone of NeMo-RL")


@pytest.fixture(scope="session")
def rlinf_clone():
    return _real("RLINF_REPO", "a local clone of RLinf")


@pytest.fixture(scope="session")
def verl_wheels():
    """Return verl's wheels by version."""
    folder = _real("VERL_WHEELS", "a folder of verl's wheels (scripts/download_verl_wheels)")
    return {wheel.name.split("-")[1]: wheel for wheel in folder.glob("verl-*.whl")}


@pytest.fixture(scope="session")
def trainers_python():
    """Return a Python that has transformers, TRL, accelerate and peft, and not parity."""
    return _real("TRAINERS_VENV", "an environment with transformers and TRL (scripts/install_trainers)") / "bin/python"


@pytest.fixture(scope="module")
def engine():
    from parity_cli.worker import start_worker
    from support.engine import Engine

    with start_worker(None) as worker:
        yield Engine(worker)
