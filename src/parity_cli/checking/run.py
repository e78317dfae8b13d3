"""Runs a project's checks. Imports little before the worker has been started."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from msgspec import structs

from parity_cli.flags import options, pairs
from parity_cli.notices import with_notices
from parity_cli.reports.model import Report
from parity_cli.settings import COMPARISON_KEYS, Settings, load_settings
from parity_cli.watching import note_files
from parity_cli.worker import Worker, start_worker
from parity_stubs.errors import ParityError

ERROR_DATA = {"upstream": {"commit": None, "source": None}, "cases": {"run": 0}, "gaps": []}


def settings_from(flags: Mapping[str, Any]) -> list[Settings]:
    """Lay a command's flags over the project's settings. `--upstream-repo` is kept apart: it beats the environment."""
    given = {name: value for name, value in flags.items() if name not in ("upstream_repo", "log", "only")}
    given["set"] = options(flags.get("set", ()))
    given |= {name: pairs(flags.get(name, ()), f"--{name}") for name in ("field", "map", "input")}
    return load_settings(given, flags.get("only"))


def one_check(flags: Mapping[str, Any]) -> Settings:
    """Return the settings for a command that concerns one check. Any will do if they agree in all that it takes."""
    first, *others = checks = settings_from(flags)
    # A project's `set` and `waivers` concern its adapter, and not upstream alone.
    taken = {*flags, "set", "waivers"} if "adapter" in flags else {*flags} - {"set"}
    for name in (name for name in Settings.__struct_fields__ if name in taken):
        if any(getattr(other, name) != getattr(first, name) for other in others):
            names = ", ".join(check.name for check in checks if check.name) or "give them names first"
            raise ParityError(
                f"[tool.parity] lists several checks, which differ in {name.replace('_', '-')}. "
                f"Choose one with --only NAME ({names})."
            )
    return first


def as_vets(checks: Sequence[Settings], flags: Mapping[str, Any]) -> list[Settings]:
    """Return the project's vets. If it lists none, return one for each check, leaving out those that repeat another."""
    listed = [check for check in checks if check.vet]
    if listed and flags.get("adapter") is None:
        return listed
    vets: list[Settings] = []
    for check in listed or checks:
        if all(_used_by_vet(check) != _used_by_vet(earlier) for earlier in vets):
            vets.append(structs.replace(check, vet=True))
    return vets


def _used_by_vet(check: Settings) -> dict[str, Any]:
    """Return the settings that can change a vet's verdict."""
    unused = ("name", "vet", *COMPARISON_KEYS)
    used = {name: value for name, value in structs.asdict(check).items() if name not in unused}
    return used | {"waivers": [waiver for waiver in check.waivers if waiver.law is not None]}


def run_checks(
    checks: Sequence[Settings],
    repo: str | None,
    *,
    log: str | None = None,
    draw_map: bool = False,
    command: str = "check",
) -> Report:
    if len(checks) == 1:
        with start_worker(checks[0].python, log) as worker:
            return replace(_run(checks[0], repo, worker, draw_map), command=command)
    names = [settings.name or f"check {number}" for number, settings in enumerate(checks, 1)]
    reports = list(_run_each(checks, repo, log, draw_map))

    from parity_cli.checking.report import merged

    return replace(merged(list(zip(names, reports, strict=True))), command=command)


def _run_each(checks: Sequence[Settings], repo: str | None, log: str | None, draw_map: bool) -> Iterator[Report]:
    """An error ends one check only. Checks in a row share a worker, and each adapter still gets a fresh process."""
    with ExitStack() as stack:
        worker: Worker | None = None
        python = None
        for settings in checks:
            try:
                if worker is None or worker.is_closed or settings.python != python:
                    stack.close()
                    worker, python = stack.enter_context(start_worker(settings.python, log)), settings.python
                yield with_notices(partial(_run, settings, repo, worker, draw_map))
            except ParityError as error:
                yield Report("check", error=str(error), data=ERROR_DATA)


def _run(settings: Settings, repo: str | None, worker: Worker, draw_map: bool) -> Report:
    # All that is slow to import is imported now, while the worker is still importing torch.
    import parity_cli.reports.publish  # noqa: F401

    note_files([*settings.trainer_config, *settings.batch, settings.contract, settings.recording])
    if settings.vet:
        from parity_cli.vetting.run import run_vet

        return run_vet(settings, repo, worker)

    from parity_cli.checking.report import check_data, check_report
    from parity_cli.checking.sides import open_sides, time_limit
    from parity_harness.jobs.compare import check
    from parity_harness.model.result import Inconclusive

    if settings.prove and find_spec("z3") is None:
        raise ParityError(
            "--prove needs z3, which the [prove] extra brings. Run `pip install z3-solver` in parity's environment."
        )
    with open_sides(settings, repo) as sides:
        worker.begin(time_limit(settings, sweeps=3 if settings.prove else 1))
        try:
            result = check(worker, sides, with_map=draw_map, prove=settings.prove)
        except Inconclusive as error:
            return Report("check", error=str(error), data=check_data(error.result, sides))
    return replace(check_report("check", result, sides), strict=settings.strict)
