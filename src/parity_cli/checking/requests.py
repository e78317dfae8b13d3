"""Validates the settings against upstream, and builds what the worker is asked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from parity_cli.checking.trainer_config import read_trainer_config
from parity_cli.contract import load_contract
from parity_cli.settings import DEFAULT_TARGET, Settings
from parity_cli.stored.recordings import SHIPPED, read_recording
from parity_cli.upstream import Upstream, open_upstream
from parity_cli.worker import DEFAULT_SECONDS
from parity_harness.dtypes import dtype_name
from parity_harness.interface import Interface
from parity_harness.request import DEFAULT_SEEDS, AdapterRequest, Check, Live, Runtime, Sweep, Waiver
from parity_harness.stored import Recording
from parity_harness.targets import project_of, read_interface, short_name
from parity_harness.targets.base import Arguments
from parity_harness.waivers import quantities
from parity_stubs.errors import ParityError, suggest

BUNDLED_ADAPTER = "composer_loss:loss_fn"


def check_request(settings: Settings, repo: str | None) -> Check:
    """`repo` is the `--upstream-repo` flag, which beats the environment as the setting does not."""
    config = settings.trainer_config
    spec, kwargs = read_trainer_config(config, settings.adapter, settings.adapter_root) if config else (None, None)
    if settings.recording is not None and repo is not None:
        raise ParityError("--recording is a source of its own. Drop --upstream-repo.")
    reference = open_live(settings, repo) if is_live(settings, repo) else _recording(settings)
    interface = reference.interface
    if kwargs is not None and interface.family != "PrimeLoss":
        raise ParityError(f"--trainer-config reads a prime-rl loss table, which says nothing of {interface.target}.")
    if settings.adapter is None and spec is None and interface.target != DEFAULT_TARGET:
        raise ParityError(f"The bundled adapter is for {DEFAULT_TARGET}. Name yours with --adapter.")

    given = {**(kwargs or {}), **settings.set}
    sweep = sweep_of(settings, interface, given)
    if isinstance(reference, Recording):
        _refuse_what_needs_live_code(settings, reference, sweep.fixed)
        sweep = replace(sweep, seeds=settings.seeds or reference.seeds)
    elif settings.batch:
        from parity_cli.checking.batches import read_batches

        sweep = replace(sweep, batches=read_batches(settings.batch, interface, settings.field))
    extra = {name: value for name, value in given.items() if name not in sweep.fixed}
    arguments = Arguments(extra, None if kwargs is None else tuple(kwargs))
    return Check(reference, adapter_request(settings.adapter or spec, settings.adapter_root, arguments), sweep)


def is_live(settings: Settings, repo: str | None) -> bool:
    """A repository alone means its HEAD. The environment's does not count, as it says where and not whether."""
    sources = (settings.upstream_rev, settings.upstream_path, settings.upstream_repo, repo)
    return settings.recording is None and any(source is not None for source in sources)


def open_live(settings: Settings, repo: str | None) -> Live:
    upstream = open_upstream(
        project_of(settings.target),
        rev=settings.upstream_rev,
        path=settings.upstream_path,
        repo=repo,
        configured_repo=settings.upstream_repo,
    )
    return as_live(upstream, settings.target, per_task=settings.per_task)


def as_live(upstream: Upstream, target: str, *, per_task: bool = False) -> Live:
    try:
        return Live(upstream.origin, read_interface(target, upstream.tree, per_task=per_task), upstream.tree)
    except ParityError as error:
        raise ParityError(f"Cannot check {target} at {upstream.origin.revision}: {error}") from None


def sweep_of(settings: Settings, interface: Interface, given: Mapping[str, Any], *, waive: bool = True) -> Sweep:
    """Of the `given` values, upstream's options are fixed for both sides."""
    fixed = {}
    for option in interface.options:
        if option.name in given:
            value = given[option.name]
            if problem := option.problem(value):
                raise ParityError(f"Upstream's {option.name} {problem}, and {value!r} was given.")
            fixed[option.name] = float(value) if option.kind == "float" and value is not None else value
        elif option.unread or (option.required and option.kind == "other"):
            default = f"the default {option.unread}, which is not a constant" if option.unread else "no default"
            raise ParityError(f"Upstream's {option.name} has {default}. Add --set {option.name}=VALUE.")
    return Sweep(
        contract=load_contract(settings.contract),
        seeds=settings.seeds or DEFAULT_SEEDS,
        dtypes=tuple(map(dtype_name, settings.dtype)),
        fixed=fixed,
        waivers=_waivers(settings, interface) if waive else (),
        runtime=Runtime(settings.device, settings.memory_limit),
    )


def adapter_request(spec: str | None, root: str | None, arguments: Arguments) -> AdapterRequest:
    if root is not None and not Path(root).expanduser().is_dir():
        raise ParityError(f"The adapter root {root} is not a folder.")
    folders = [*([Path(root).expanduser().resolve()] if root is not None else []), Path.cwd()]
    roots = (path for folder in folders for path in (folder, folder / "src") if path.is_dir())
    return AdapterRequest(
        BUNDLED_ADAPTER if spec is None else spec,
        tuple(dict.fromkeys(map(str, roots))),
        str(bundled_folder()),
        named=spec is not None,
        arguments=arguments,
    )


def bundled_folder() -> Path:
    """Return the adapter that was installed beside this package, whatever else of that name is importable."""
    return Path(__file__).resolve().parents[2] / BUNDLED_ADAPTER.partition(":")[0]


def time_limit(settings: Settings, sweeps: float = 1.0) -> float:
    return settings.timeout or DEFAULT_SECONDS * sweeps * max((settings.seeds or 0) / DEFAULT_SEEDS, 1.0)


def _recording(settings: Settings) -> Recording:
    path = SHIPPED if settings.recording is None else Path(settings.recording).expanduser()
    recording = read_recording(path)
    recorded = recording.interface.target
    if settings.target is not DEFAULT_TARGET and settings.target.lower() not in (recorded, short_name(recorded)):
        project_of(settings.target)
        which = "The shipped recording" if settings.recording is None else f"The recording {path}"
        raise ParityError(f"{which} is of {recorded}. For {settings.target}, give --upstream-rev or --upstream-path.")
    where = "shipped with parity" if settings.recording is None else str(path)
    return replace(recording, origin=replace(recording.origin, source="recording", location=where))


def _refuse_what_needs_live_code(settings: Settings, recording: Recording, fixed: Mapping[str, Any]) -> None:
    defaults = recording.interface.defaults
    changed = [name for name, value in fixed.items() if value != defaults.get(name)]
    unserved = {
        "--set": settings.set,
        "--batch": settings.batch,
        "--per-task": settings.per_task and "task" not in recording.interface.by_role,
        f"more than its {recording.seeds} seeds": (settings.seeds or 0) > recording.seeds,
        f"the config's {', '.join(changed)}": changed,
    }
    for what in (what for what, asked in unserved.items() if asked):
        raise ParityError(f"A recording cannot answer new cases, so it cannot serve {what}. Add --upstream-rev REV.")


def _waivers(settings: Settings, interface: Interface) -> tuple[Waiver, ...]:
    waivers = tuple(Waiver(item.quantity, item.reason, item.min, item.max) for item in settings.waivers)
    for waiver in waivers:
        if waiver.quantity not in (known := quantities(interface)):
            raise ParityError(f"A waiver names {waiver.quantity!r}. {suggest(waiver.quantity, known)}")
        if not waiver.low <= waiver.high or waiver.low == -waiver.high == float("-inf"):
            raise ParityError(f"The waiver of {waiver.quantity} needs a min, a max or both, with min <= max.")
    return waivers
