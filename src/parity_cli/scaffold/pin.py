"""Works out the settings that `parity init` saves, and resolves the revision to a full sha."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from parity_cli.checking.functions import BUNDLED_ADAPTER, Trainer, own_function, target_in
from parity_cli.scaffold.install import public
from parity_cli.settings import KEYS, SOURCES, VERSION, Settings, from_flags, load_settings
from parity_cli.settings_file import find_pyproject
from parity_cli.upstream import open_upstream
from parity_cli.upstream.checkout import at_revision
from parity_harness.model.function import Origin, Project
from parity_harness.trainers import project_of
from parity_stubs.errors import ParityError


@dataclass(frozen=True)
class Pin:
    """The settings to save, by their names in `Settings`, what each pin came from, and what the user must know."""

    values: dict[str, Any]
    origins: dict[str, Origin]
    notes: list[str]


def pin(given: Mapping[str, str], existing: Mapping[str, Any] | None) -> Pin:
    """Lay the flags in `given` over the folder's `existing` table."""
    checks = [from_flags(given)] if existing is None else load_settings(given)
    named = {*given, *(existing or ())}
    if all(check.has_own_reference for check in checks) and named.isdisjoint((*SOURCES, "upstream_repo", "target")):
        pinned = Pin({"version": VERSION, **given} if existing is None else dict(given), {}, [])
    else:
        pinned = _pin_upstream(given, existing, checks)
    if any(check.has_own_reference and check.adapter is None and not check.trainer_config for check in checks):
        raise ParityError("A reference was named, and nothing to compare with it. Add --adapter SPEC.")
    if "reference_rev" not in given:
        return pinned
    function = own_function(checks[0].reference or checks[0].adapter, checks[0].adapter_root, Trainer())
    with at_revision(function, given["reference_rev"]) as earlier:
        origins = pinned.origins | {"reference_rev": earlier.origin}
    return Pin(pinned.values | {"reference_rev": earlier.origin.commit}, origins, pinned.notes)


def _pin_upstream(given: Mapping[str, str], existing: Mapping[str, Any] | None, checks: list[Settings]) -> Pin:
    """Resolve upstream's revision, and make sure that the commit has every target."""
    asked = from_flags(given)
    project = _one_project(checks, existing or {})
    configured = checks[0].upstream_repo
    upstream = open_upstream(project, rev=asked.upstream_rev, repo=asked.upstream_repo, configured_repo=configured)
    for check in checks:
        try:
            target_in(upstream, check.target)
        except ParityError as error:
            raise ParityError(f"Cannot pin {check.target} at {upstream.origin.revision}: {error}") from None

    unnamed = [check for check in checks if check.adapter is None and not check.trainer_config]
    if any(check.target != Settings().target for check in unnamed):
        raise ParityError(f"The bundled adapter implements {Settings().target} alone. Name yours with --adapter.")
    start = {"version": VERSION, "adapter": BUNDLED_ADAPTER, "target": asked.target} if existing is None else {}
    values = {**start, **given, "upstream_rev": upstream.origin.commit}
    if asked.upstream_repo is not None:
        values["upstream_repo"] = public(asked.upstream_repo)

    notes = []
    if unnamed:
        notes.append(
            f"No --adapter was given, so the gate checks {BUNDLED_ADAPTER}. Unless you have a module of that name, "
            "that is the loss bundled with parity and not yours. Set `adapter` in pyproject.toml."
        )
    if asked.upstream_repo is None and os.environ.get(project.variable):
        fallback = configured or project.url
        notes.append(f"The pin was read from {project.variable}. Where that is not set, {fallback} must have it.")
    if existing is None and (outer := find_pyproject(KEYS)):
        notes.append(f"In this folder, these settings take the place of those in {outer}.")
    return Pin(values, {"upstream_rev": upstream.origin}, notes)


def _one_project(checks: list[Settings], existing: Mapping[str, Any]) -> Project:
    """Return the upstream that all the checks share. One pin cannot serve checks that each name their own."""
    own_keys = {key.replace("-", "_") for check in existing.get("checks", ()) for key in check}
    project, *others = {project_of(check.target) for check in checks}
    if others or own_keys & {*SOURCES, "upstream_repo"}:
        raise ParityError("The checks in [tool.parity] do not share one upstream. Move each pin by hand.")
    return project
