"""`parity targets`."""

from typing import Any

import click

from parity_cli import flags
from parity_cli.checking.provenance import origin_data, origin_text
from parity_cli.checking.requests import time_limit
from parity_cli.checking.run import settings_from
from parity_cli.reports.model import Report, Table
from parity_cli.upstream import Upstream, open_upstream
from parity_cli.verdict import VerdictCommand
from parity_cli.worker import start_worker
from parity_harness.channel import Stopped
from parity_harness.origin import Project
from parity_harness.request import Live, Probe
from parity_harness.targets import PROJECTS, offered, project_of, short_name
from parity_stubs.errors import ParityError


@click.command("targets", cls=VerdictCommand, error_data={"targets": []})
@flags.together(flags.live_upstream, flags.worker)
@click.option("--target", metavar="PROJECT", help="prime-rl or verl. A folder, wheel or repository shows which it is.")
def command(**given: Any) -> Report:
    """List what an upstream revision offers to check, and why any of it cannot be checked."""
    settings, repo = settings_from(given)[0], given["upstream_repo"]

    def opened(project: Project) -> Upstream:
        where = {
            "rev": settings.upstream_rev,
            "path": settings.upstream_path,
            "configured_repo": settings.upstream_repo,
        }
        return open_upstream(project, repo=repo, **where)

    with start_worker(settings.python, given["log"]) as worker:
        named = given["target"] or not (repo or settings.upstream_path)
        for project in [project_of(settings.target)] if named else PROJECTS.values():
            if (upstream := opened(project)).tree.find(project.module):
                break
        else:
            raise ParityError(f"{upstream.origin.location} holds no loss file of {' or '.join(PROJECTS)}.")
        offers = offered(project, upstream.tree)
        targets: list[dict[str, Any]] = []
        for name, read in offers.items():
            unique = [short_name(other) for other in offers].count(short_name(name)) == 1
            entry: dict[str, Any] = {"name": short_name(name) if unique else name, "options": [], "reason": None}
            try:
                interface = read()
                entry |= {"function": interface.function, "options": [option.name for option in interface.options]}
                worker.ask(
                    Probe(Live(upstream.origin, interface, upstream.tree)), time_limit(settings), f"Trying {name}"
                )
            except Stopped:
                raise
            except ParityError as error:
                entry["reason"] = str(error)
            targets.append(entry | {"checkable": entry["reason"] is None})

    usable = [(entry["name"], ", ".join(entry["options"]) or "-") for entry in targets if entry["checkable"]]
    others = [(entry["name"], entry["reason"]) for entry in targets if not entry["checkable"]]
    return Report(
        "targets",
        title=f"{len(usable)} of {len(targets)} targets can be checked in {origin_text(upstream.origin)}",
        blocks=[
            Table(header, rows, labels=2)
            for header, rows in ((("target", "options"), usable), (("cannot be checked", "why"), others))
            if rows
        ],
        data={"upstream": origin_data(upstream.origin), "targets": targets},
    )
