"""The entries of a Hydra `defaults` list, and where each one's content goes."""

from dataclasses import dataclass, replace
from typing import Any

from parity_cli.preflight.config.yaml_files import YamlFile
from parity_stubs.errors import ParityError

GLOBAL = "_global_"


@dataclass(frozen=True)
class Entry:
    """Either `group@package: option`, or a fixed `group/option@package`, for which no other option can be chosen.

    `group` and `package` are as written: relative to those of the file that holds the list, which are the `parent_`s.
    """

    group: str
    option: Any
    package: str | None = None
    is_fixed: bool = False
    is_optional: bool = False
    is_override: bool = False
    parent_group: str = ""
    parent_package: str = ""

    @property
    def full_group(self) -> str:
        """The group's path from the top of the search path."""
        if self.group.startswith("/"):
            return self.group.strip("/")
        return _join("/", self.parent_group, self.group.rstrip("/"))

    @property
    def config_name(self) -> str:
        return _join("/", self.full_group, self.option)

    @property
    def configures_hydra(self) -> bool:
        """Hydra's own groups (logging, launcher) are not read: they may need plugins that are not installed here."""
        return not self.is_fixed and (self.group.startswith("hydra/") or self.full_group.startswith("hydra/"))

    @property
    def override_key(self) -> str:
        """The name by which a launcher, or an `override` entry, chooses another option."""
        package = self.full_package(header=None)
        if package == self.full_group.replace("/", "."):
            return self.full_group
        return f"{self.full_group}@{package or GLOBAL}"

    def full_package(self, header: str | None) -> str:
        """Return the dotted key under which the content goes, given the file's `# @package` header."""
        if self.package is not None:
            package = "" if self.package == "_here_" else self.package
        elif header not in (None, "_group_"):
            package = f"{GLOBAL}.{header}"
        else:
            package = self.group.strip("/").replace("/", ".")
        if "_group_" in package:
            package = f"{GLOBAL}.{package}".replace("_group_", self.full_group.replace("/", "."))
        if isinstance(self.option, str):
            package = package.replace("_name_", self.option)
        return _join(".", self.parent_package, package).rpartition(GLOBAL)[2].removeprefix(".")

    def fixed(self, path: str) -> "Entry":
        """Return this entry as one that names the file `path`."""
        group, slash, option = path.rpartition("/")
        return replace(self, group=group + slash, option=option, is_fixed=True)


SELF = Entry("", "_self_", is_fixed=True)


def parse_defaults(file: YamlFile) -> list[Entry]:
    """Return a file's entries. `SELF` stands for the file's own content, and comes last unless it is listed."""
    if not isinstance(file.defaults, list):
        raise ParityError(f"In {file.path}, `defaults` must be a list, such as [base, _self_].")
    entries = [_parse_entry(item, file) for item in file.defaults]
    if entries.count(SELF) > 1:
        raise ParityError(f"In {file.path}, `defaults` lists _self_ twice. Keep one.")
    is_override = [entry.is_override for entry in entries if entry != SELF and not entry.configures_hydra]
    if is_override != sorted(is_override):
        raise ParityError(f"In {file.path}, move the `override` entries to the end of `defaults`, as Hydra requires.")
    return entries if SELF in entries else [*entries, SELF]


def is_option(value: Any) -> bool:
    """Tell whether `value` names one option of a group, or several."""
    return all(isinstance(name, str) for name in (value if isinstance(value, list) else [value]))


def _parse_entry(item: Any, file: YamlFile) -> Entry:
    if isinstance(item, str):
        path, at, package = item.partition("@")
        return Entry("", None, package if at else None).fixed(path)
    fields = dict(item) if isinstance(item, dict) else {}
    is_optional = len(fields) > 1 and bool(fields.pop("optional", False))  # as Hydra 1.0 wrote it
    match list(fields.items()):
        case [(str(name), option)] if name.strip() and (option is None or is_option(option)):
            *keywords, target = name.split()
            group, at, package = target.partition("@")
            if group and set(keywords) <= {"optional", "override"}:
                return Entry(
                    group,
                    option,
                    package if at else None,
                    is_optional=is_optional or "optional" in keywords,
                    is_override="override" in keywords,
                )
    raise ParityError(f"In {file.path}, write {str(item)[:200]} under `defaults` as `- NAME` or `- GROUP: OPTION`.")


def _join(separator: str, *parts: str) -> str:
    return separator.join(part for part in parts if part)
