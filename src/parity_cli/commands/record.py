"""`parity record`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from parity_cli import flags
from parity_cli.checking.provenance import origin_data, origin_text
from parity_cli.checking.requests import is_live, open_live, sweep_of, time_limit
from parity_cli.checking.run import one_check
from parity_cli.outputs import RECORDING
from parity_cli.reports.model import Facts, Report
from parity_cli.stored.recordings import write_recording
from parity_cli.verdict import VerdictCommand
from parity_cli.worker import start_worker
from parity_harness.request import Record
from parity_stubs.errors import ParityError


@click.command("record", cls=VerdictCommand)
@flags.together(flags.live_upstream, flags.target, flags.per_task, flags.only)
@click.option("--output", required=True, type=RECORDING, metavar="FILE", help="Where to save the recording.")
@flags.together(flags.sweep_size, flags.worker)
def command(output: str, **given: Any) -> Report:
    """Save upstream's answers to the sweep, for `parity check --recording` on a runner with no network."""
    settings = one_check({**given, "contract": "default"})
    if not is_live(settings, given["upstream_repo"]):
        raise ParityError("A recording is made from live code. Give --upstream-rev or --upstream-path.")
    with start_worker(settings.python, given["log"]) as worker:
        live = open_live(settings, given["upstream_repo"])
        if required := [option.name for option in live.interface.options if option.unread]:
            raise ParityError(f"Upstream's {required[0]} has no constant default, which a recording needs. Check live.")
        recording = worker.ask(Record(live, sweep_of(settings, live.interface, {})), time_limit(settings, 2))
    # A recording is passed around, so it names no folder of the machine that made it.
    origin = replace(live.origin, location="", rev=live.origin.rev or Path(live.origin.location).name)
    size = write_recording(Path(output).expanduser(), replace(recording, origin=origin))
    cases = len(recording.answers)
    return Report(
        "record",
        title=f"Recorded {cases:,} cases of {live.interface.target} in {output} ({size / 1e6:.1f} MB)",
        blocks=[Facts([("Upstream", origin_text(live.origin))])],
        data={"upstream": origin_data(live.origin), "cases": {"run": cases}, "output": output, "bytes": size},
    )
