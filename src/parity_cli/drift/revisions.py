"""Two revisions of one function: how they are compared, and what else changed between them."""

from __future__ import annotations

import posixpath
from dataclasses import replace

from parity_cli.checking.sides import runtime_of, sweep_of
from parity_cli.settings import Settings
from parity_harness.jobs.pairs import Sides
from parity_harness.model.function import Function
from parity_harness.model.request import Names
from parity_harness.model.result import Compared
from parity_stubs.tree import Snapshot, Tree


def sides_of(settings: Settings, before: Function, after: Function, names: Names) -> Sides:
    """The settings' waivers and batch concern an adapter, so none applies."""
    before, after = (replace(side, roles=settings.input, given=settings.set) for side in (before, after))
    sweep = replace(sweep_of(settings, settings.set), read_batch=None, gradient_only=False)
    return Sides(before, after, sweep, runtime_of(settings), before.interface, names, equals=True)


def changed_and_not_run(sides: Sides, result: Compared) -> list[str]:
    """Return the source files that differ between the two, and that neither ran. Those nearest the function lead."""
    assert isinstance(sides.reference, Function) and sides.reference.upstream and sides.candidate.upstream
    before, after = sides.reference.upstream, sides.candidate.upstream
    old, new = _files(before), _files(after)
    ran = {_from_package(before, path) for path in result.reference.upstream_files}
    ran |= {_from_package(after, path) for path in result.candidate.upstream_files}
    own = _from_package(after, result.candidate.file).lstrip("/")
    changed = [path for path in old.keys() | new.keys() if old.get(path) != new.get(path) and path not in ran]
    return sorted(changed, key=lambda path: (-len(posixpath.commonpath([path, own])), path))


def _files(tree: Tree) -> dict[str, bytes]:
    assert isinstance(tree.files, Snapshot)
    return {_from_package(tree, path): content for path, content in tree.files.contents.items()}


def _from_package(tree: Tree, path: str) -> str:
    """A repository has its package under src/, and a wheel at its top."""
    parts = path.split("/")
    starts = [place for place, part in enumerate(parts[:-1]) if part == tree.package]
    return "/".join(parts[starts[-1] :]) if starts else path
