"""Walks upstream's first-parent history, and finds the stretches over which a target stays the same."""

from __future__ import annotations

from dataclasses import dataclass

from parity_cli.progress import Progress
from parity_cli.reports.safe_text import redact
from parity_cli.upstream.objects import Commit, Objects, Unreadable
from parity_cli.upstream.repository import Repository
from parity_harness.origin import Origin
from parity_harness.request import Live
from parity_harness.targets import project_of, read_interface
from parity_stubs.errors import ParityError
from parity_stubs.fingerprint import fingerprint
from parity_stubs.syntax import find_module
from parity_stubs.tree import Tree


@dataclass(frozen=True)
class Stretch:
    """Commits in a row with one state: the source that runs, and its options. `state` is the reason if it has none.

    `is_fork_point` marks the commit where B's line of history starts, when that is not A.
    """

    commits: tuple[Commit, ...]
    state: Live | str
    is_fork_point: bool = False


def stretches(repository: Repository, start: str, end: str, target: str, show: Progress) -> list[Stretch]:
    project = project_of(target)

    def walk(objects: Objects, shas: list[str]) -> list[Stretch]:
        first, commits = objects.log("-1", shas[0]), objects.log(shas[1], f"^{shas[0]}")
        if not commits and shas[0] != shas[1]:
            raise ParityError(f"{end} is older than {start}. Write the range as {end}..{start}.")
        parent = objects.log("-1", f"{commits[0].sha}^") if commits and objects.commit(f"{commits[0].sha}^") else []
        fork = [] if parent == first else parent
        states: dict[str, Live | str] = {}
        runs: list[tuple[str, list[Commit]]] = []
        for number, commit in enumerate([*first, *fork, *commits]):
            show("Reading commits", number, len(commits))
            tree = Tree(objects.files(commit.sha), project.package)
            try:
                interface = read_interface(target, tree)
                module = find_module(tree, project.module)
                assert module is not None
                key = repr((fingerprint(tree, module, interface.function), interface.fields, interface.options))
                if key not in states:
                    origin = Origin(project.name, "git", redact(repository.location), None, commit.sha)
                    states[key] = Live(origin, interface, tree.snapshot())
            except Unreadable:
                raise
            except ParityError as error:
                key = states[str(error)] = str(error)
            if not runs or runs[-1][0] != key:
                runs.append((key, []))
            runs[-1][1].append(commit)
        return [Stretch(tuple(run), states[key], run[:1] == fork) for key, run in runs]

    return repository.visit([start, end], walk, history=True)
