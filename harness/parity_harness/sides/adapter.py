"""Finds the user's adapter and loads it, from its source bytes, with upstream importable beside it."""

from __future__ import annotations

import ast
import hashlib
import importlib
import sys
import sysconfig
import traceback
from collections.abc import Mapping, Sequence
from functools import reduce
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from parity_harness.request import AdapterRequest
from parity_harness.targets.base import Modules, Target
from parity_stubs.errors import ParityError, suggest
from parity_stubs.loader import Package
from parity_stubs.tree import Folder, Tree

_INSTALLED = tuple({sysconfig.get_path(name) + "/" for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_OURS = ("/parity_harness/", "/parity_stubs/")


class OwnSources:
    """An import hook for the adapter's own files. It never reads a .pyc, which a quick edit can leave stale."""

    def __init__(self, mutated: Mapping[str, ast.Module]) -> None:
        self.package = ""
        self.hashes: dict[str, str] = {}
        sources = self

        class Loader(SourceFileLoader):
            def get_code(self, fullname: str) -> CodeType:
                data = self.get_data(self.path)
                sources.hashes[self.path] = hashlib.sha256(data).hexdigest()
                return compile(mutated.get(self.path, data), self.path, "exec", dont_inherit=True)

        self.loader = Loader

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        is_source = spec is not None and spec.origin and type(spec.loader) is SourceFileLoader
        if spec and is_source and (name.partition(".")[0] == self.package or not _is_installed(spec.origin or "")):
            spec.loader = self.loader(name, spec.origin or "")
        return spec


def load_adapter(
    request: AdapterRequest, target: Target, tree: Tree | None
) -> tuple[Any, Modules, str, dict[str, str]]:
    """Return the function, upstream's modules as the adapter sees them, its file, and its own files' hashes."""
    where, attribute = _split(request.spec)
    sources = OwnSources(request.mutated)
    sys.meta_path.insert(0, sources)
    sys.path[:0] = request.roots
    file = _file(where, request) if _is_path(where) else _in_roots(where, request.roots)
    fork = _fork(file, target) if file else None
    sys.argv, hashes = [where], sources.hashes
    try:
        if file and fork:  # its helpers must be the fork's own, or a change in one of them would go unseen
            name = ".".join(file.relative_to(fork).with_suffix("").parts).removesuffix(".__init__")
            top = fork.parent if fork.name == "src" else fork  # prime-rl's configs lie beside src, under packages/
            package = Package(Tree(Folder(top), target.project.package), {name, target.project.module}, str(top))
            modules, module, hashes = _serve(package), package.module(name), package.hashes
        else:
            modules = _serve(Package(tree, whole={target.project.module})) if tree else _serve_stand_ins(target)
            module = _import_file(file, sources) if file and _is_path(where) else _import_name(where, request, sources)
    except ParityError:
        raise
    except BaseException as error:
        raise ParityError(_import_failure(request.spec, where, error, target, live=tree is not None)) from None
    shown = str(getattr(module, "__file__", None) or where)
    try:
        function = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        names = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise ParityError(f"{shown} has no {attribute!r}. {suggest(attribute, names)}") from None
    if not callable(function):
        raise ParityError(f"{request.spec} is a {type(function).__name__}, and an adapter must be a function.")
    if isinstance(function, type):
        raise ParityError(f"{request.spec} is a class. Make an instance at the top of its module, and name that.")
    return function, modules, shown, hashes


def own_place(frames: Sequence[traceback.FrameSummary]) -> str:
    """Return " (file:line)" for the innermost frame in the user's own code, or "" if there is none."""
    for frame in reversed(frames):
        file = frame.filename
        if not (file.startswith("<") or _is_installed(file) or any(part in file for part in _OURS)):
            return f" ({file}:{frame.lineno})"
    return ""


def _split(spec: str) -> tuple[str, str]:
    where, _, attribute = spec.rpartition(":" if ":" in spec else ".")
    is_module = all(part.isidentifier() for part in where.split(".")) and not spec.endswith(".py")
    if not attribute or not (is_module or (":" in spec and _is_path(where))):
        raise ParityError(f"An adapter is package.module:function or path/to/file.py:function, not {spec!r}.")
    return where, attribute


def _is_path(where: str) -> bool:
    return where.endswith(".py") or "/" in where


def _is_installed(path: str) -> bool:
    return path.startswith(_INSTALLED) or "/site-packages/" in path or "/dist-packages/" in path


def _file(where: str, request: AdapterRequest) -> Path:
    for root in request.roots:
        if (path := Path(root, Path(where).expanduser())).is_file():
            return path.resolve()
    raise ParityError(f"The adapter's file {where} does not exist. Check the path, or give --adapter-root.")


def _in_roots(name: str, roots: Sequence[str]) -> Path | None:
    stems = (Path(root, *name.split(".")) for root in roots)
    files = (file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py")))
    return next((file.resolve() for file in files if file.is_file()), None)


def _fork(file: Path, target: Target) -> Path | None:
    """Return the source root if the file lies inside a copy of upstream's own package."""
    entry = Path(*target.project.module.split(".")).with_suffix(".py")
    inside = (folder.parent for folder in file.parents if folder.name == target.project.package)
    return next((root for root in inside if (root / entry).is_file()), None)


def _import_file(file: Path, sources: OwnSources) -> ModuleType:
    """Import a file under the name that it has in its package, so that its relative imports work."""
    root, parts = file.parent, [file.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    sources.package = parts[0]
    name = ".".join(parts).removesuffix(".__init__")
    if len(parts) > 1 and parts[0] not in sys.modules and file.suffix == ".py":
        module = importlib.import_module(name)
        if module.__file__ == str(file):
            return module
    # A package of our own making, so that the name is free and the file's neighbours are relative imports.
    _namespace("_adapter", [str(file.parent)])
    name = f"_adapter.{file.stem.replace('.', '_')}"
    spec = spec_from_file_location(name, file, loader=sources.loader(name, str(file)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_name(name: str, request: AdapterRequest, sources: OwnSources) -> ModuleType:
    """Look in the roots first. Then an adapter that was named may be installed; the default is the bundled one."""
    top = sources.package = name.partition(".")[0]
    own = PathFinder.find_spec(top, list(request.roots))
    is_installed = request.named and getattr(PathFinder.find_spec(top), "origin", None)
    if own and (own.origin or _in_roots(name, request.roots)):
        for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == top]:
            del sys.modules[loaded]
        if not own.origin:  # Python would prefer any other copy that has an __init__.py, wherever it lies
            _namespace(top, [str(Path(root, top)) for root in sys.path])
    elif top == Path(request.bundled).name and not is_installed:
        init = str(Path(request.bundled, "__init__.py"))
        spec = spec_from_file_location(top, init, loader=sources.loader(top, init))
        assert spec is not None and spec.loader is not None
        sys.modules[top] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[top])
    return importlib.import_module(name)


def _namespace(name: str, folders: list[str]) -> None:
    sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    sys.modules[name].__path__ = folders


def _serve(package: Package) -> Modules:
    sys.meta_path.insert(0, package)
    return package.module


def _serve_stand_ins(target: Target) -> Modules:
    """Make importable the few names that a recording knows."""
    for name, members in {target.project.package: {}, **target.stand_ins()}.items():
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            dotted = ".".join(parts[:depth])
            sys.modules.setdefault(dotted, ModuleType(dotted)).__path__ = []
            if depth > 1:
                setattr(sys.modules[".".join(parts[: depth - 1])], parts[depth - 1], sys.modules[dotted])
        vars(sys.modules[name]).update(members)
    return sys.modules.__getitem__


def _import_failure(spec: str, where: str, error: BaseException, target: Target, *, live: bool) -> str:
    missing = (error.name or "") if isinstance(error, ImportError) else ""
    if isinstance(error, ModuleNotFoundError) and f"{where}.".startswith(f"{missing}."):
        return f"The adapter's module {where} was not found. Check the name, or give its folder as --adapter-root."
    place = own_place(traceback.extract_tb(error.__traceback__))
    hint = ""
    if missing.partition(".")[0] == target.project.package and not live:
        hint = " Only a live upstream can supply that name: add --upstream-rev."
    elif isinstance(error, ModuleNotFoundError):
        hint = " Install it, or use --python to run in the adapter's own environment."
    return f"Importing the adapter {spec} raised {type(error).__name__}: {error}{place}.{hint}"
