"""`parity diff`."""

import os
from typing import Any

import click
from msgspec import structs

from parity_cli import flags
from parity_cli.checking.functions import target_in
from parity_cli.checking.run import one_check
from parity_cli.checking.sides import time_limit
from parity_cli.drift.diff_report import diff_report
from parity_cli.drift.revisions import sides_of
from parity_cli.reports.model import Report
from parity_cli.settings import Settings
from parity_cli.upstream import open_upstream
from parity_cli.verdict import VerdictCommand
from parity_cli.worker import start_worker
from parity_harness.jobs.diff import diff
from parity_harness.model.function import Function
from parity_harness.model.request import Names
from parity_harness.trainers import is_in_a_file, project_of
from parity_stubs.errors import ParityError


@click.command("diff", cls=VerdictCommand, error_data={"changes": []})
@click.argument("rev_a")
@click.argument("rev_b")
@flags.together(flags.upstream_repo, flags.target, flags.set_option, flags.input_role, flags.only)
@flags.together(flags.sweep, flags.worker)
def command(rev_a: str, rev_b: str, **given: Any) -> Report:
    """Compare two upstream revisions, folders or wheels: the report to read before a bump.

    It fails when values or gradients differ, on the inputs and options that both have, or at their own defaults.
    """
    settings = structs.replace(
        one_check(given), set=flags.options(given["set"]), input=flags.pairs(given["input"], "--input")
    )
    with start_worker(settings.python, given["log"]) as worker:
        before, after = (_open(name, settings, given["upstream_repo"]) for name in (rev_a, rev_b))
        short = _short(rev_a, before), _short(rev_b, after)
        sides = sides_of(settings, before, after, Names(*short) if short[0] != short[1] else Names(rev_a, rev_b))
        worker.begin(time_limit(settings))
        return diff_report(diff(worker, sides), sides)


def _open(name: str, settings: Settings, repo: str | None) -> Function:
    """A folder that merely shares its name with a branch, and holds no upstream, is not what was meant."""
    project, target = project_of(settings.target), settings.target
    surely_a_path = name.endswith((".whl", "/")) or name.startswith((".", "/", "~"))
    upstream = open_upstream(project, path=name) if surely_a_path or os.path.isdir(name) else None
    if upstream and not surely_a_path:
        tree = upstream.tree
        holds_it = tree.module_at(target.partition(":")[0]) if is_in_a_file(target) else tree.find(project.module)
        upstream = upstream if holds_it else None
    upstream = upstream or open_upstream(project, rev=name, repo=repo, configured_repo=settings.upstream_repo)
    try:
        return target_in(upstream, target)
    except ParityError as error:
        raise ParityError(f"Cannot check {target} at {upstream.origin.revision}: {error}") from None


def _short(name: str, opened: Function) -> str:
    if opened.origin.source == "path":
        return os.path.basename(opened.origin.location)
    return name[:9] if name == opened.origin.commit else name
