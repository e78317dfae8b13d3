"""`parity init`: pin upstream in pyproject.toml, and write a CI workflow."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import click

from parity_cli import flags
from parity_cli.command_line import Command
from parity_cli.files import write_whole
from parity_cli.reports.safe_text import log_safe
from parity_cli.scaffold import workflow as workflows
from parity_cli.scaffold.install import install_spec, is_local
from parity_cli.scaffold.pin import pin
from parity_cli.scaffold.pyproject import with_settings
from parity_cli.settings import KEYS, REFERENCES, load_settings
from parity_cli.settings_file import own_table
from parity_stubs.errors import ParityError
from parity_stubs.text import MAX_TEXT_BYTES, read_bytes

_PYPROJECT = Path("pyproject.toml")


@click.command("init", cls=Command)
@flags.adapter
@flags.reference
@flags.target
@click.option("--upstream-rev", metavar="REV", help="The branch, tag or sha to pin (default HEAD).")
@flags.upstream_repo
@click.option("--workflow", is_flag=True, help=f"Also write {workflows.PATH}: a merge gate and a nightly run.")
@click.option("--install", metavar="SPEC", help="Where the workflow installs parity from (default: as this copy was).")
@click.option("--force", is_flag=True, help="Move the pin, change the settings given, and replace the workflow.")
def command(workflow: bool, install: str | None, force: bool, **options: str | None) -> None:
    """Write [tool.parity] into this folder's pyproject.toml, with upstream pinned to a full sha."""
    if install is not None and not workflow:
        raise ParityError("--install is for the workflow. Add --workflow.")
    given = {name: value for name, value in options.items() if value is not None}
    existing = own_table(_PYPROJECT, KEYS) if _PYPROJECT.exists() else None
    only_workflow = existing is not None and workflow and not given and not force
    if existing is not None and not force and not only_workflow:
        raise ParityError("pyproject.toml already has [tool.parity]. --force moves its pin and sets what you give.")

    # Everything is drafted before anything is written, so a refusal changes nothing.
    drafts: dict[Path, str] = {}
    lines: list[str] = []
    notes: list[str] = []
    if workflow:
        path, drafts[path], notes = _draft_workflow(install, force, {*given, *(existing or ())})
    if not only_workflow:
        pinned = pin(given, existing)
        old = read_bytes(_PYPROJECT, MAX_TEXT_BYTES).decode() if _PYPROJECT.exists() else ""
        drafts = {
            _PYPROJECT: with_settings(old, pinned.values, {key: origin.rev for key, origin in pinned.origins.items()}),
            **drafts,
        }
        lines = [
            f"Pinned {origin.project or 'the reference at'} {origin.revision}." for origin in pinned.origins.values()
        ]
        lines += _listed(pinned.values)
        notes = [*pinned.notes, *notes]
    else:
        load_settings({})
    for path, text in drafts.items():
        write_whole(path, text)
        lines.append(f"Wrote {path}.")
    click.echo(log_safe("\n".join([*lines, *(f"Note: {note}" for note in notes), "Next: parity check"])))


def _draft_workflow(install: str | None, force: bool, keys: Collection[str]) -> tuple[Path, str, list[str]]:
    """Return the workflow's path, which is under the repository's root, its text, and what the user must know."""
    here = Path.cwd()
    root = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    path = workflows.PATH if root == here else root / workflows.PATH
    if path.exists() and not force:
        raise ParityError(f"{path} already exists. --force replaces it.")
    spec = install_spec(root) if install is None else install
    note = f"The workflow installs parity from {spec}."
    if is_local(spec):
        note += (
            " That is on this machine, and GitHub's own runners cannot reach it."
            " For them, set PARITY_INSTALL in the workflow to a git URL, or to a wheel in your repository."
        )
    folder = here.relative_to(root).as_posix()
    has_upstream = not any(key in keys for key in REFERENCES)
    return path, workflows.render(spec, folder, nightly=has_upstream, history="reference_rev" in keys), [note]


def _listed(values: dict[str, Any]) -> list[str]:
    return [f"  {name.replace('_', '-')} = {value}" for name, value in values.items() if name != "version"]
