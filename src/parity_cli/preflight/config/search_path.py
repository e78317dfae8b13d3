"""Finds a config's other files: in its own folder, and then on `hydra.searchpath`."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from parity_cli.preflight.config.inheritance import with_parents
from parity_cli.preflight.config.override_syntax import Override
from parity_cli.preflight.config.yaml_files import YamlFile, read_yaml
from parity_cli.preflight.config.yaml_tree import YamlTree
from parity_cli.preflight.document import LIST, EvaluationError, kind
from parity_stubs.errors import ParityError

_KEY = ("hydra", "searchpath")


class SearchPath:
    """Reads each file once. An entry that cannot be resolved is an error only if a search reaches it."""

    def __init__(self, primary: Path, overrides: Sequence[Override]) -> None:
        self.primary = with_parents(read_yaml(primary))
        if not isinstance(self.primary.content, dict):
            raise ParityError(f"{primary} must hold a table of keys at the top, and holds a list.")
        self.folders = [primary.parent]
        self._files: dict[Path, YamlFile] = {}
        self._unresolved: EvaluationError | None = None
        try:
            self._add_entries(overrides)
        except EvaluationError as error:
            self._unresolved = error

    def find(self, name: str) -> YamlFile | None:
        """Return the config of this name, such as `model/large`, if there is one."""
        file_name = name if name.endswith((".yaml", ".yml")) else f"{name}.yaml"
        for folder in self.folders:
            path = folder / file_name
            if path.is_file():
                if path not in self._files:
                    self._files[path] = read_yaml(path)
                return self._files[path]
        self._require_every_entry(f"where {name!r} is")
        return None

    def options(self, group: str) -> set[str]:
        """Return the names of a group's configs."""
        return {path.stem for folder in self.folders for path in (folder / group).glob("*.yaml")}

    def is_group_choice(self, override: Override) -> bool:
        """Tell whether an override chooses a group's option, and does not set a value."""
        if isinstance(override.value, dict):
            return False
        if any((folder / override.key).is_dir() for folder in self.folders):
            return True
        if "." not in override.key and override.key not in self.primary.content:
            self._require_every_entry(f"whether {override.key!r} is a config group")
        return False

    def _add_entries(self, overrides: Sequence[Override]) -> None:
        tree = YamlTree(dict(self.primary.content))
        for override in overrides:
            if override.key == "hydra.searchpath":
                tree.root["hydra"] = {"searchpath": override.value}
        if tree.written(_KEY) is None:
            return
        document = tree.document()
        entries = document.get(_KEY)
        if kind(entries) != LIST:
            raise ParityError(f"For {self.primary.path}, hydra.searchpath must be a list, such as [file://configs].")
        for index in entries.names:
            self.folders.append(_folder(str(document.get((*_KEY, index)))))

    def _require_every_entry(self, question: str) -> None:
        if self._unresolved:
            raise ParityError(
                f"Cannot tell {question}: hydra.searchpath in {self.primary.path} has {self._unresolved}. "
                "Name the folders with --set 'hydra.searchpath=[file://FOLDER]'."
            )


def _folder(entry: str) -> Path:
    """Return an entry's folder. A package is located and never imported: it may well import torch."""
    scheme, separator, location = entry.partition("://")
    if not separator:
        return Path(entry)
    if scheme == "file":
        return Path(location)
    if scheme != "pkg":
        raise EvaluationError(f"{entry!r}, which is neither file:// nor pkg://")
    package, *subfolders = location.replace("/", ".").split(".")
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if spec is None or not spec.submodule_search_locations:
        raise EvaluationError(f"{entry!r}, and no package {package!r} is installed here")
    return Path(next(iter(spec.submodule_search_locations)), *subfolders)
