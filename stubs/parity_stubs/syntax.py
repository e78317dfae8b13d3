"""A module as a list of top-level statements, so that one name can be had without running the rest."""

import ast
import copy
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib.util import resolve_name

from parity_stubs.errors import ParityError
from parity_stubs.tree import Source, Tree

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Import = ast.Import | ast.ImportFrom

_CONFIG_BASES = ("Config", "BaseModel", "BaseSettings")


@dataclass(eq=False)
class Statement:
    """A top-level statement. An import of several names is split into one statement for each."""

    node: ast.stmt

    @cached_property
    def binds(self) -> frozenset[str]:
        return frozenset(_bound(self.node))

    @cached_property
    def uses(self) -> frozenset[str]:
        # A config class is replaced by a stand-in, which needs nothing that the real one does.
        nodes = () if self.is_config else ast.walk(self.runnable)
        return frozenset(node.id for node in nodes if isinstance(node, ast.Name))

    @cached_property
    def runnable(self) -> ast.stmt:
        if not isinstance(self.node, ast.Assign | ast.AnnAssign):
            return self.node
        node: ast.stmt = _WithoutAnnotated().visit(copy.deepcopy(self.node))
        return node

    @cached_property
    def is_config(self) -> bool:
        node = self.node
        return isinstance(node, ast.ClassDef) and any(
            name.endswith(_CONFIG_BASES) for name in (node.name, *map(ast.unparse, node.bases))
        )

    @cached_property
    def is_effect(self) -> bool:
        """Tell whether it may change something that it does not bind, as `TABLE["x"] = 1` does."""
        return not self.binds or not isinstance(self.node, Definition | Import | ast.Assign | ast.AnnAssign)


class Module:
    """A parsed module."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.package = source.module if source.is_package else source.module.rpartition(".")[0]
        try:
            with warnings.catch_warnings(action="ignore"):
                self.node = ast.parse(source.text, source.path)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise ParityError(
                f"Python {sys.version_info.major}.{sys.version_info.minor} cannot parse upstream's {source.path}: "
                f"{error}. If it uses newer syntax, run parity, and any --python, under a newer Python."
            ) from None
        self.statements = [Statement(part) for node in self.node.body for part in _split(node)]
        self._binders: dict[str, list[Statement]] = {}
        for statement in self.statements:
            for name in statement.binds:
                self._binders.setdefault(name, []).append(statement)

    def binding(self, name: str) -> Statement | None:
        """Return the last statement that binds `name`."""
        return self._binders[name][-1] if name in self._binders else None

    def is_bound_once(self, name: str) -> bool:
        return len(self._binders.get(name, ())) == 1

    def needed_for(self, names: Iterable[str]) -> list[Statement]:
        """Return, in order, the statements that `names` depend on, with any that may change those."""
        needed, chosen = set(names), set[Statement]()
        effects = [statement for statement in self.statements if statement.is_effect]
        while (
            new := (
                {statement for name in needed for statement in self._binders.get(name, ())}
                | {statement for statement in effects if statement.uses & needed}
            )
            - chosen
        ):
            chosen |= new
            needed = needed.union(*(statement.uses for statement in new))
        return [statement for statement in self.statements if statement in chosen]

    def imported_module(self, node: ast.ImportFrom) -> str:
        """Return the absolute name of the module that a `from` import reads."""
        return resolve_name("." * node.level + (node.module or ""), self.package)

    @cached_property
    def star_imports(self) -> list[str]:
        """Return the modules behind `from m import *`, last first."""
        stars = reversed(self._binders.get("*", []))
        return [self.imported_module(star.node) for star in stars if isinstance(star.node, ast.ImportFrom)]

    @cached_property
    def optional_imports(self) -> frozenset[str]:
        """Return the packages imported inside a `try`, which upstream can do without."""
        tries = (node for node in ast.walk(self.node) if isinstance(node, ast.Try))
        nodes = [node for block in tries for statement in block.body for node in ast.walk(statement)]
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
        return frozenset(name.partition(".")[0] for name in names)


_parse = lru_cache(maxsize=64)(Module)


def find_module(tree: Tree, name: str) -> Module | None:
    """Return a module of the tree. Revisions that share a file share its parse."""
    if name not in tree.parsed:
        source = tree.find(name) if tree.owns(name) else None
        tree.parsed[name] = source and _parse(source)
    module: Module | None = tree.parsed[name]
    return module


def resolve(
    tree: Tree, module: Module, name: str, seen: frozenset[tuple[str, str]] = frozenset()
) -> tuple[Module, Statement] | None:
    """Follow re-exports to the statement that defines `name`. Return None if that lies outside the tree."""
    if (module.source.module, name) in seen:
        return None
    seen |= {(module.source.module, name)}
    statement = module.binding(name)
    if statement is None:
        origins = [(origin, name) for origin in module.star_imports]
    elif isinstance(statement.node, ast.ImportFrom):
        origins = [(module.imported_module(statement.node), statement.node.names[0].name)]
    else:
        return module, statement
    for origin, original in origins:
        if (other := find_module(tree, origin)) and (found := resolve(tree, other, original, seen)):
            return found
    return None


def tail(node: ast.expr) -> str:
    """Return the last name in `a.b.c`, or "" for any other expression."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _split(node: ast.stmt) -> Iterator[ast.stmt]:
    if isinstance(node, ast.Import):
        yield from (ast.copy_location(ast.Import([alias]), node) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (ast.copy_location(ast.ImportFrom(node.module, [alias], node.level), node) for alias in node.names)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        yield node


class _WithoutAnnotated(ast.NodeTransformer):
    """Turns the alias `Annotated[A | B, Field(...)]` into `A | B`, which needs no pydantic."""

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        return node.slice.elts[0] if tail(node.value) == "Annotated" and isinstance(node.slice, ast.Tuple) else node


def _bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, Definition):
        yield node.name
    elif isinstance(node, Import):
        yield from (alias.asname or alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)
