"""Runs a project's checks. Imports little before the worker has been started."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from parity_cli.flags import option_value, pairs
from parity_cli.reports.model import Report
from parity_cli.settings import Settings, load_settings
from parity_cli.worker import Worker, start_worker
from parity_stubs.errors import ParityError

ERROR_DATA = {"upstream": {"commit": None, "source": None}, "cases": {"run": 0}}


def settings_from(flags: Mapping[str, Any]) -> list[Settings]:
    """Lay a command's flags over the project's settings. `--upstream-repo` is kept apart: it beats the environment."""
    given = {name: value for name, value in flags.items() if name not in ("upstream_repo", "log", "only")}
    given["set"] = {name: option_value(text) for name, text in pairs(flags.get("set", ()), "--set").items()}
    given["field"] = pairs(flags.get("field", ()), "--field")
    return load_settings(given, flags.get("only"))


def one_check(flags: Mapping[str, Any]) -> Settings:
    """Return the settings for a command that concerns a single check."""
    checks = settings_from(flags)
    if len({(check.target, check.adapter if "adapter" in flags else None) for check in checks}) > 1:
        raise ParityError("[tool.parity] lists several checks. Choose one with --only NAME.")
    return checks[0]


def run_checks(checks: list[Settings], repo: str | None, *, log: str | None = None, draw_map: bool = False) -> Report:
    if len(checks) == 1:
        with start_worker(checks[0].python, log) as worker:
            return _run(checks[0], repo, worker, draw_map)
    reports = []
    for number, settings in enumerate(checks, 1):
        try:
            report = run_checks([settings], repo, log=log, draw_map=draw_map)
        except ParityError as error:
            report = Report("check", error=str(error), data=ERROR_DATA)
        reports.append((settings.name or f"check {number}", report))

    from parity_cli.checking.report import merged

    return merged(reports)


def _run(settings: Settings, repo: str | None, worker: Worker, draw_map: bool) -> Report:
    from parity_cli.checking.report import check_report
    from parity_cli.checking.requests import check_request, time_limit

    request = replace(check_request(settings, repo), draw_map=draw_map)
    import parity_cli.reports.publish  # noqa: F401  (now, while the worker is still importing torch)

    result = worker.ask(request, time_limit(settings))
    return replace(check_report("check", result, request.adapter), strict=settings.strict)
