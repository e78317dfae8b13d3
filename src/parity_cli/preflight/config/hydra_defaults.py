"""Composes a YAML config's `defaults` as Hydra 1.3 does.

Hydra itself would bring antlr 4.9 into the trainer's environment, import every package on the search path, and read
files of any size. Tests compare the result with that of `hydra.compose`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from parity_cli.preflight.config.defaults_list import SELF, Entry, is_option, parse_defaults
from parity_cli.preflight.config.override_syntax import Action, Override
from parity_cli.preflight.config.search_path import SearchPath
from parity_cli.preflight.config.yaml_files import IncludeCounter, YamlFile
from parity_cli.preflight.config.yaml_tree import MISSING, YamlTree
from parity_cli.preflight.document import MAX_DEPTH, EvaluationError
from parity_stubs.errors import ParityError, suggest


def compose(search_path: SearchPath, choices: Sequence[Override]) -> YamlTree:
    """Return the unresolved config. `choices` are the launcher's overrides of config groups."""
    tree = YamlTree({})
    for part in _Composer(search_path, choices).parts():
        names = part.package.split(".") if part.package else []
        if len(names) > MAX_DEPTH:
            raise ParityError(f"The package of {part.file.path} is nested deeper than the limit of {MAX_DEPTH} levels.")
        content = part.file.content
        for name in reversed(names):
            content = {name: content}
        try:
            tree.merge((), content)
        except EvaluationError as error:
            raise ParityError(f"Cannot merge {part.file.path} into the files before it: found {error}.") from None
    tree.root.pop("hydra", None)
    return tree


@dataclass(frozen=True)
class _Part:
    """A file whose content goes under the dotted key `package`."""

    file: YamlFile
    package: str


class _Composer:
    """Flattens the defaults lists into the files to merge. All of its tables are by `Entry.override_key`."""

    def __init__(self, search_path: SearchPath, choices: Sequence[Override]) -> None:
        self._search_path = search_path
        self._counter = IncludeCounter(search_path.primary.path)
        self._appended: list[Entry] = []
        self._overrides: dict[str, Any] = {}
        self._deletions: dict[str, Override] = {}
        self._deleted: set[str] = set()
        self._overridden: set[str] = set()
        self._chosen: dict[str, str | None] = {}
        for choice in choices:
            self._add_choice(choice)

    def parts(self) -> list[_Part]:
        """Return the files in the order of their merging."""
        primary = self._search_path.primary
        parts = self._expand(primary, Entry("", primary.path.stem), (), self._appended)
        if unused := self._overrides.keys() - self._overridden:
            key = min(unused)
            raise ParityError(
                f"Cannot override the group {key!r}, which no earlier `defaults` of {primary.path} lists. "
                f"{suggest(key, self._chosen)} To add it, write --set +{key}=OPTION."
            )
        if unused := self._deletions.keys() - self._deleted:
            raise self._deletions[min(unused)].refusal("no `defaults` lists it. Check its spelling")
        return parts

    def _add_choice(self, choice: Override) -> None:
        if choice.action is Action.DELETE:
            self._deletions[choice.target] = choice
        elif choice.action is Action.ADD_OR_CHANGE:
            raise choice.refusal("Hydra takes no '++' for a config group. Write one '+', or none")
        elif not is_option(choice.value):
            advice = suggest(str(choice.value), self._search_path.options(choice.key))
            raise choice.refusal(f"that folder is a config group, so it takes an option's name. {advice[:-1]}")
        elif choice.action is Action.ADD:
            self._appended.append(Entry(choice.key, choice.value, choice.package))
        else:
            self._overrides[choice.target] = choice.value

    def _expand(
        self, file: YamlFile, source: Entry, ancestors: tuple[Path, ...], appended: Sequence[Entry] = ()
    ) -> list[_Part]:
        """Return the parts of `file`, which `source` named."""
        self._counter.add(file, ancestors)
        ancestors = (*ancestors, file.path)
        package = source.full_package(file.package)
        listed = [*parse_defaults(file), *appended]
        parts = {listed.index(SELF): [_Part(file, package)]}
        entries = {}
        for position, written in enumerate(listed):
            entry = replace(written, parent_group=source.full_group, parent_package=package)
            if written == SELF or entry.configures_hydra:
                continue
            if entry.is_override:
                self._overrides.setdefault(entry.override_key, entry.option)
            else:
                entries[position] = entry

        # Last to first, so that a later file's `override` reaches an earlier entry.
        interpolated = {}
        for position in reversed(entries):
            entry = self._with_override(entries[position])
            if "${" in f"{entry.group}{entry.option}":
                interpolated[position] = entry
            else:
                parts[position] = self._include(entry, ancestors)
        for position, entry in interpolated.items():
            parts[position] = self._include(self._interpolate(entry, file), ancestors)
        return [part for position in sorted(parts) for part in parts[position]]

    def _with_override(self, entry: Entry) -> Entry:
        if entry.is_fixed or entry.override_key not in self._overrides:
            return entry
        self._overridden.add(entry.override_key)
        return replace(entry, option=self._overrides[entry.override_key])

    def _interpolate(self, entry: Entry, file: YamlFile) -> Entry:
        """Resolve an entry like `optim: ${model}`, whose keys are the other groups."""
        text = entry.group + entry.option if entry.is_fixed else entry.option
        names = YamlTree({**self._chosen, "defaults": file.defaults, "_entry_": text})
        try:
            option = names.document().get(("_entry_",))
        except EvaluationError as error:
            raise ParityError(f"The `defaults` of {file.path} have {error}.") from None
        return entry.fixed(str(option)) if entry.is_fixed else replace(entry, option=str(option))

    def _include(self, entry: Entry, ancestors: tuple[Path, ...]) -> list[_Part]:
        if isinstance(entry.option, list):
            parts: list[_Part] = []
            for option in reversed(entry.option):
                parts = self._include(entry.fixed(f"{entry.group}/{option}"), ancestors) + parts
            return parts
        if not entry.is_fixed and not self._choose(entry):
            return []
        file = self._search_path.find(entry.config_name)
        if file is not None:
            return self._expand(file, entry, ancestors)
        if entry.is_optional:
            return []
        folders = ", ".join(map(str, self._search_path.folders))
        advice = suggest(entry.option, self._search_path.options(entry.full_group))
        raise ParityError(f"Could not load {entry.config_name!r} for {ancestors[-1]}, looking in {folders}. {advice}")

    def _choose(self, entry: Entry) -> bool:
        """Record a group's option, and tell whether there is a file to include."""
        key = entry.override_key
        if key in self._deletions and self._deletions[key].value in (None, entry.option):
            self._deleted.add(key)
            return False
        if key in self._chosen and (self._chosen[key] != entry.option or self._is_leaf(entry)):
            raise ParityError(
                f"The defaults list {key!r} twice. Write `override {key}: OPTION`, or --set {key}=OPTION."
            )
        self._chosen[key] = entry.option
        if entry.option == MISSING:
            options = ", ".join(sorted(self._search_path.options(entry.full_group)))
            raise ParityError(f"You must specify {key!r}, with --set {key}=OPTION. Its options are: {options}.")
        return entry.option is not None

    def _is_leaf(self, entry: Entry) -> bool:
        """Tell whether an entry's file has no defaults of its own. Hydra lets only the others be listed twice."""
        file = self._search_path.find(entry.config_name) if entry.option else None
        return file is not None and not file.defaults
