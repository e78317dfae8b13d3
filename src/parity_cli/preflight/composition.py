"""Composes a YAML config's `defaults` with Hydra's own algorithm.

`hydra.compose` would resolve the whole search path, import its packages and every installed plugin, and read files of
any size. So Hydra is given a repository that does none of that, and a test holds the result equal to `hydra.compose`'s.
"""

import importlib.util
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, ListConfig, OmegaConf

from parity_cli.preflight.document import MAX_VALUES, Branch, Document, Undecided
from parity_cli.preflight.yaml_files import first_line, parse_yaml, resolve
from parity_stubs.errors import ParityError
from parity_stubs.text import read_text

MAX_INCLUDES = 500


class Composer:
    """Composes one primary config, with or without overrides. Each file is read once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._repository = _Repository(path)

    def compose(self, overrides: Sequence[Override] = ()) -> tuple[DictConfig, list[Override]]:
        """Return the unresolved config, and those of `overrides` that set a value, not a group's option."""
        self._repository.start()
        try:
            with warnings.catch_warnings(action="ignore"):  # Hydra's advice on migrating
                found = create_defaults_list(
                    self._repository, self._path.name, list(overrides), prepend_hydra=False, skip_missing=False
                )
                return self._merge(found.defaults), found.config_overrides
        except ParityError:
            raise
        except RecursionError:
            raise ParityError(f"The defaults of {self._path} include each other without end.") from None
        except Exception as error:  # Hydra checks a defaults list with ValueError and assert
            raise ParityError(f"Hydra cannot compose {self._path}: {first_line(error)}.") from None

    def _merge(self, defaults: Sequence[Any]) -> DictConfig:
        config, size = OmegaConf.create({}), 0
        for default in defaults:
            loaded, values = self._repository.loaded[default.config_path]
            if (size := size + values) > MAX_VALUES:
                raise ParityError(f"{self._path} composes to more than the limit of {MAX_VALUES:,} values.")
            part = loaded.config
            if default.package:
                part = OmegaConf.create({})
                OmegaConf.update(part, default.package, loaded.config, merge=False)
            config.merge_with(part)
        if "hydra" in config.keys():  # noqa: SIM118 (`in config` would resolve it)
            del config["hydra"]
        return config


class _Repository(ConfigRepository):
    def __init__(self, primary: Path) -> None:
        self.loaded: dict[str, tuple[ConfigResult, int]] = {}
        self._primary = primary
        self._asked = 0
        content = self._read(primary.name, primary).config
        if not isinstance(content, DictConfig):
            raise ParityError(f"{primary} must hold a table of keys at the top, and holds a list.")
        self._top = Document(content, resolve)
        self.sources = [FileConfigSource("main", str(primary.absolute().parent))]
        self._unknown = self._extend_search_path()

    def start(self) -> None:
        self._asked = 0

    def config_exists(self, config_path: str) -> bool:
        return self.load_config(config_path) is not None

    def group_exists(self, config_path: str) -> bool:
        if super().group_exists(config_path):
            return True
        if "." not in config_path and not self._top.has((config_path,)):
            self._need_search_path(f"whether {config_path!r} is a config group")
        return False

    def load_config(self, config_path: str) -> ConfigResult | None:
        self._asked += 1
        if self._asked > 3 * MAX_INCLUDES:  # Hydra asks up to three times for each
            raise ParityError(f"The defaults of {self._primary} include more than the limit of {MAX_INCLUDES} files.")
        if config_path in self.loaded:
            return self.loaded[config_path][0]
        for source in self.sources:
            if source.is_config(config_path):
                return self._read(config_path, Path(source.path, source._normalize_file_name(config_path)))
        self._need_search_path(f"where {config_path!r} is")
        return None

    def _read(self, config_path: str, file: Path) -> ConfigResult:
        text = read_text(file)
        content, size = parse_yaml(text, file)
        try:
            with warnings.catch_warnings(action="ignore"):
                result = ConfigResult("main", str(file), content, ConfigSource._get_header_dict(text[:512]))
                listed = self._create_defaults_list(config_path, self._extract_defaults_list(config_path, content))
        except Exception as error:
            raise ParityError(f"Hydra cannot read {file}: {first_line(error)}.") from None
        # Hydra's own groups (logging, launcher) configure Hydra, and may need plugins that are not installed here.
        result.defaults_list = [
            one for one in listed if not str(getattr(one, "group", "")).lstrip("/").startswith("hydra/")
        ]
        self.loaded[config_path] = result, size
        return result

    def _extract_defaults_list(self, config_path: str, cfg: Any) -> ListConfig:
        """A table named `defaults` is an ordinary key, in a config that is meant for OmegaConf alone."""
        if config_path == self._primary.name and isinstance(cfg, DictConfig) and OmegaConf.is_dict(cfg.get("defaults")):
            return OmegaConf.create([])
        return super()._extract_defaults_list(config_path, cfg)

    def _extend_search_path(self) -> str | None:
        """Add the entries up to the first that cannot be resolved, and return why that one cannot."""
        key = ("hydra", "searchpath")
        try:
            entries = self._top.get(key) if self._top.has(key) else None
            if entries is not None and not (isinstance(entries, Branch) and isinstance(entries.node, ListConfig)):
                raise ParityError(f"In {self._primary}, hydra.searchpath must be a list of strings.")
            for index in entries.names if entries else ():
                self.sources.append(FileConfigSource("searchpath", _folder(str(self._top.get((*key, index))))))
        except Undecided as problem:
            return str(problem)
        return None

    def _need_search_path(self, question: str) -> None:
        if self._unknown:
            raise ParityError(f"Cannot tell {question}: hydra.searchpath in {self._primary} has {self._unknown}.")


def _folder(entry: str) -> str:
    """Find a search path's folder. A package is located and never imported: it may well import torch."""
    if not entry.startswith("pkg://"):
        if "://" in entry.removeprefix("file://"):
            raise Undecided(f"{entry!r}, which is neither file:// nor pkg://")
        return entry
    top, *rest = entry.removeprefix("pkg://").replace("/", ".").split(".")
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    if spec is None or not spec.submodule_search_locations:
        raise Undecided(f"{entry!r}, and no package {top!r} is installed here")
    return str(Path(next(iter(spec.submodule_search_locations)), *rest))
