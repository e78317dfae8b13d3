"""Runs upstream's modules from their source bytes, apart from every other copy of them."""

import __future__

import ast
import builtins
import hashlib
import itertools
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name
from types import ModuleType
from typing import Any

from parity_stubs.config import Place, read_config
from parity_stubs.stand_ins import AbsentModule, StandInUsed, absent, config_class
from parity_stubs.syntax import Module, Statement, find_module, resolve
from parity_stubs.tree import Tree

PRIVATE_PREFIX = "_upstream"
_COPIES = itertools.count()


class Package:
    """One private copy of an upstream package.

    The modules named in `whole` run from top to bottom. In any other, a name runs only the statements that it needs,
    when it is first asked for: that is how `import_object` is had without wandb, and `masked_mean` without Ray.
    `folder` goes before each file's name in tracebacks and in `hashes`.
    """

    def __init__(self, tree: Tree, whole: Collection[str], folder: str = "") -> None:
        self.folder = folder
        self.tree = tree
        self.whole = whole
        self.hashes: dict[str, str] = {}
        self._prefix = f"{PRIVATE_PREFIX}{next(_COPIES)}_"
        self._modules: dict[str, ModuleType] = {}
        self._ran: set[Statement] = set()
        self._configs: dict[ast.ClassDef, type] = {}

    def module(self, name: str) -> ModuleType:
        if name in self._modules:
            return self._modules[name]
        parsed = find_module(self.tree, name)
        if parsed is None:
            raise ModuleNotFoundError(f"No module named {name!r} in this upstream revision", name=name)
        module = self._modules[name] = ModuleType(self._prefix + name)
        vars(module).update(
            __file__=self._file(parsed),
            __builtins__={**vars(builtins), "__import__": lambda *args, **kw: self._import(parsed, *args, **kw)},
            __getattr__=lambda attribute: self._define(parsed, attribute),
        )
        if parsed.source.is_package:
            module.__path__ = []
        sys.modules[module.__name__] = module  # dataclasses look their module up there
        if name in self.whole:
            self._run(parsed, parsed.statements)
        return module

    def config(self, place: Place) -> type:
        """Return the stand-in for a config class."""
        if place[1] not in self._configs:
            read = read_config(self.tree, place)
            self._note(place[0])
            self._configs[place[1]] = config_class(
                read.name,
                {option.name: option.default for option in read.options if not option.required},
                {name: (lambda inner=inner: self.config(inner)()) for name, inner in read.nested},
                tuple(self.config(base) for base in read.bases[:1]),
            )
        return self._configs[place[1]]

    # These three make the package importable under its real name, once it is put on `sys.meta_path`.
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        source = self.tree.find(name) if self.tree.owns(name) else None
        return ModuleSpec(name, self, is_package=source.is_package) if source else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self.module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass

    def _define(self, parsed: Module, name: str) -> Any:
        namespace = vars(self._modules[parsed.source.module])
        inner = f"{parsed.source.module}.{name}"
        if name == "__all__" and not parsed.binding(name):
            return [bound for statement in parsed.statements for bound in statement.binds if bound[0].isalpha()]
        if parsed.binding(name):
            self._run(parsed, parsed.needed_for([name]))
        if name in namespace:
            return namespace[name]
        if parsed.source.is_package and self.tree.find(inner):
            return self.module(inner)
        if not parsed.binding(name) and (found := resolve(self.tree, parsed, name)):
            return getattr(self.module(found[0].source.module), name)
        raise AttributeError(f"module {parsed.source.module!r} has no attribute {name!r}")

    def _run(self, parsed: Module, statements: Sequence[Statement]) -> None:
        namespace = vars(self._modules[parsed.source.module])
        postponed = __future__.annotations.compiler_flag if parsed.binding("annotations") else 0
        self._note(parsed)
        for statement in statements:
            if statement in self._ran or "*" in statement.binds:
                continue
            self._ran.add(statement)
            for name in statement.uses if parsed.star_imports else ():
                if not parsed.binding(name) and resolve(self.tree, parsed, name):
                    namespace[name] = self._define(parsed, name)
            if isinstance(statement.node, ast.ClassDef) and statement.is_config:
                namespace[statement.node.name] = self.config((parsed, statement.node))
                continue
            body = ast.Module([statement.runnable], [])
            code = compile(body, self._file(parsed), "exec", postponed, dont_inherit=True)
            try:
                exec(code, namespace)
            except StandInUsed:
                if statement.is_effect:
                    raise
                namespace.update({name: absent(f"{parsed.source.module}.{name}") for name in statement.binds})

    def _import(
        self,
        importer: Module,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        name = resolve_name("." * level + name, importer.package)
        top = name.partition(".")[0]
        if self.tree.owns(name):
            module = self.module(name)
            return module if fromlist else self.module(top)
        if top in sys.modules or find_spec(top) or top in importer.optional_imports:
            return __import__(name, fromlist=fromlist or ())
        name = name if fromlist else top
        return self._modules.setdefault(name, AbsentModule(name))

    def _note(self, parsed: Module) -> None:
        if self._file(parsed) not in self.hashes:
            self.hashes[self._file(parsed)] = hashlib.sha256(parsed.source.text).hexdigest()

    def _file(self, parsed: Module) -> str:
        return os.path.join(self.folder, parsed.source.path)
