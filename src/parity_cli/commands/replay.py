"""`parity replay`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from parity_cli import flags
from parity_cli.checking.report import check_report
from parity_cli.checking.requests import adapter_request, time_limit
from parity_cli.checking.run import ERROR_DATA, settings_from
from parity_cli.reports.model import Report
from parity_cli.stored.counterexamples import read_counterexample
from parity_cli.upstream import open_repository, open_upstream
from parity_cli.verdict import VerdictCommand
from parity_cli.worker import start_worker
from parity_harness.request import Replay, Runtime
from parity_harness.stored import Counterexample
from parity_harness.targets import project_of
from parity_harness.targets.base import Arguments
from parity_stubs.errors import ParityError
from parity_stubs.tree import Tree


@click.command("replay", cls=VerdictCommand, error_data=ERROR_DATA)
@click.argument("counterexample", type=click.Path(path_type=Path))
@flags.together(flags.adapter, flags.worker)
def command(counterexample: Path, adapter: str | None, adapter_root: str | None, **given: Any) -> Report:
    """Run a saved counterexample again, with no network. It passes once the adapter is mended."""
    settings, saved = settings_from(given)[0], read_counterexample(counterexample)
    # The options that were the adapter's own mean nothing to another one.
    arguments = Arguments(saved.extra, saved.as_trainer) if adapter in (None, saved.adapter) else Arguments()
    if adapter is None and adapter_root is None and saved.adapter_root is not None:
        root = counterexample.resolve().parent / saved.adapter_root
        adapter_root = str(root) if root.is_dir() else None
    request = adapter_request(saved.adapter if adapter is None else adapter, adapter_root, arguments)
    with start_worker(settings.python, given["log"]) as worker:
        runtime = Runtime(settings.device, settings.memory_limit)
        result = worker.ask(Replay(saved, request, _tree_at_hand(saved), runtime), time_limit(settings))
    rev = saved.origin.rev or Path(saved.origin.location).name
    origin = replace(saved.origin, source="recording", rev=rev, location=f"its answer, saved in {counterexample}")
    return check_report("replay", replace(result, origin=origin), request, save=False)


def _tree_at_hand(saved: Counterexample) -> Tree | None:
    """Return upstream's source, for the adapter's own imports, if it is still on this machine."""
    origin, project = saved.origin, project_of(saved.interface.target)
    with suppress(ParityError):
        if origin.source == "path":
            return open_upstream(project, path=origin.location).tree
        if origin.source == "git" and origin.commit:
            with open_repository(project, origin.location) as repository:
                return repository.read(origin.commit, project.package)[1] if repository.holds(origin.commit) else None
    return None
