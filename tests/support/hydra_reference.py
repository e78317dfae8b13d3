"""Composes a config with the real Hydra, and with preflight."""

import warnings

import hydra
from omegaconf import OmegaConf

from parity_cli.preflight.config.loading import load_config


def composed_by_hydra(file, overrides=()):
    folder = str(file.absolute().parent)
    with warnings.catch_warnings(action="ignore"), hydra.initialize_config_dir(folder, version_base="1.1"):
        return OmegaConf.to_container(hydra.compose(file.stem, list(overrides)))


def composed_by_parity(file, overrides=()):
    return OmegaConf.to_container(load_config(file, overrides).effective.get(()).node)


def assert_as_hydra_composes(file, overrides=()):
    assert composed_by_parity(file, overrides) == composed_by_hydra(file, overrides), (file, overrides)
