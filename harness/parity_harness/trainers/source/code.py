"""The code that a loss may run, gathered across a trainer's classes and modules."""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from parity_stubs.config import Place, find_bases, find_class
from parity_stubs.errors import ParityError
from parity_stubs.syntax import Definition, Import, Module, find_module, resolve, tail
from parity_stubs.tree import Tree

Lineage = Sequence[Place]
_LOOKUPS = ("get", "pop", "getattr", "hasattr")


@dataclass(frozen=True)
class _Mentions:
    """What one piece of code names. `keys` are the strings that it looks up, and `words` those and its attributes."""

    nodes: tuple[ast.AST, ...]
    names: tuple[str, ...]
    members: tuple[tuple[str, str], ...]
    keys: frozenset[str]
    words: frozenset[str]


class Code:
    """`faked` names the functions and methods that never run, and are therefore not followed."""

    def __init__(self, tree: Tree, faked: Collection[str] = ()) -> None:
        self.tree = tree
        self.faked = faked
        self.pieces: dict[ast.AST, _Mentions] = {}

    def add(self, module: Module, node: ast.AST) -> None:
        """Add a piece of code, and all that it uses of the trainer's modules."""
        if node in self.pieces:
            return
        mentions = self.pieces[node] = _mentions(node)
        for name in mentions.names:
            self.add_name(module, name)
        for owner, name in mentions.members:
            if other := self._module_called(module, owner):
                self.add_name(other, name)
        for inner in mentions.nodes:
            if isinstance(inner, ast.ImportFrom) and (other := find_module(self.tree, module.imported_module(inner))):
                for alias in inner.names:
                    self.add_name(other, alias.name)

    def add_name(self, module: Module, name: str) -> None:
        found = None if name in self.faked else resolve(self.tree, module, name)
        if found and not (found[1].is_config or isinstance(found[1].node, Import)):
            self.add(found[0], found[1].node)

    def add_methods(self, lineage: Lineage, name: str) -> None:
        """Add a method, as far up as it calls `super()`, and the methods that it calls in turn."""
        for module, node in () if name in self.faked else methods(lineage, name):
            if node in self.pieces:
                continue
            self.add(module, node)
            members = self.pieces[node].members
            for owner, called in members:
                if owner in ("self", "cls", "super()"):
                    self.add_methods(lineage, called)
            if not any(called == name and owner != "self" for owner, called in members):
                return

    @property
    def nodes(self) -> Iterator[ast.AST]:
        return (node for mentions in self.pieces.values() for node in mentions.nodes)

    @property
    def words(self) -> set[str]:
        return {word for mentions in self.pieces.values() for word in mentions.words}

    @property
    def keys(self) -> set[str]:
        return {key for mentions in self.pieces.values() for key in mentions.keys}

    def digest(self) -> str:
        return hashlib.sha256("\n".join(map(_text, self.pieces)).encode()).hexdigest()

    def _module_called(self, module: Module, name: str) -> Module | None:
        statement = module.binding(name)
        match statement.node if statement else None:
            case ast.ImportFrom(names=[alias]) as node:
                return find_module(self.tree, f"{module.imported_module(node)}.{alias.name}")
            case ast.Import([alias]):
                return find_module(self.tree, alias.name)
        return None


def first_module(tree: Tree, *names: str) -> Module:
    """Return the first of some modules that a revision has."""
    found = next(filter(None, (find_module(tree, name) for name in names)), None)
    if found is None:
        raise ParityError(f"it has no module {names[0]}. Is it the right project? --target names that.")
    return found


def lineage_of(tree: Tree, module: Module, name: str) -> list[Place]:
    """Return a class, and then those of its ancestors that the trainer defines."""
    place = find_class(tree, module, name)
    if place is None:
        raise ParityError(f"its {module.source.path} has no class {name}.")
    lineage = [place]
    for known in lineage:
        lineage += [base for base in find_bases(tree, known) if base not in lineage]
    return lineage


def methods(lineage: Lineage, name: str) -> list[tuple[Module, ast.FunctionDef]]:
    """Return each definition of a method, the subclass's first."""
    return [
        (module, item)
        for module, node in lineage
        for item in node.body
        if isinstance(item, ast.FunctionDef) and item.name == name
    ]


def parameters(node: ast.FunctionDef) -> dict[str, tuple[ast.expr | None, ast.expr | None]]:
    """Return the annotation and the default of each parameter."""
    positional = [*node.args.posonlyargs, *node.args.args]
    defaults = [*[None] * (len(positional) - len(node.args.defaults)), *node.args.defaults, *node.args.kw_defaults]
    every = zip((*positional, *node.args.kwonlyargs), defaults, strict=True)
    return {item.arg: (item.annotation, default) for item, default in every}


def words_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {word for node in nodes for word in _mentions(node).words}


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in nodes for name in _mentions(node).names}


def key_of(node: ast.AST) -> str:
    """Return the string in `x["key"]`, `x.get("key")`, `getattr(x, "key")` or `"key" in x`, or else ""."""
    match node:
        case ast.Subscript(_, ast.Constant(str(key))) | ast.Compare(ast.Constant(str(key)), [ast.In() | ast.NotIn()]):
            return key
        case ast.Call(ast.Attribute() as func, [ast.Constant(str(key)), *_]) if func.attr in _LOOKUPS:
            return key
        case ast.Call(ast.Name() as func, [_, ast.Constant(str(key)), *_]) if func.id in _LOOKUPS:
            return key
    return ""


@lru_cache(maxsize=4096)
def _mentions(piece: ast.AST) -> _Mentions:
    nodes = tuple(_without_annotations(piece))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)]
    keys = frozenset(map(key_of, nodes)) - {""}
    members = ((_owner(node.value), node.attr) for node in attributes)
    return _Mentions(
        nodes=nodes,
        names=tuple(dict.fromkeys(n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load))),
        members=tuple(dict.fromkeys(member for member in members if member[0])),
        keys=keys,
        words=keys | {node.attr for node in attributes},
    )


def _owner(node: ast.expr) -> str:
    if isinstance(node, ast.Call) and tail(node.func) == "super":
        return "super()"
    return node.id if isinstance(node, ast.Name) else ""


def _without_annotations(piece: ast.AST) -> Iterator[ast.AST]:
    waiting = [piece]
    while waiting:
        node = waiting.pop()
        yield node
        annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
        waiting += reversed([child for child in ast.iter_child_nodes(node) if child is not annotation])


@lru_cache(maxsize=4096)
def _text(piece: ast.AST) -> str:
    """Return the code without comments, layout or docstrings."""
    copy = ast.parse(ast.unparse(piece))
    for node in ast.walk(copy):
        if isinstance(node, Definition) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(copy)
