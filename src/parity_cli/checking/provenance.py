"""What every report says of how its result was reached."""

from __future__ import annotations

from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from parity_cli.checking.requests import bundled_folder
from parity_harness.origin import Origin
from parity_harness.result import Compared


def is_bundled(result: Compared) -> bool:
    return Path(result.candidate_file).resolve().is_relative_to(bundled_folder())


def origin_text(origin: Origin) -> str:
    if origin.source == "path":
        return f"{origin.project} in {origin.location}, as it is there (no commit)"
    revision = f"{origin.rev}, commit {origin.commit}" if origin.rev != origin.commit else f"commit {origin.commit}"
    if origin.source == "recording":
        return f"a recording of {origin.project} {revision if origin.commit else origin.rev} ({origin.location})"
    return f"{origin.project} {revision}, from {origin.location}"


def origin_data(origin: Origin) -> dict[str, Any]:
    return {
        "project": origin.project,
        "source": origin.source,
        "location": origin.location,
        "rev": origin.rev,
        "commit": origin.commit,
    }


def provenance_rows(result: Compared) -> list[tuple[str, str]]:
    known, rules = result.provenance, result.rules
    files = {**known.upstream_files, **known.candidate_files}
    device = (
        known.device if known.device == known.requested_device else f"{known.device} (asked: {known.requested_device})"
    )
    returned = [f"{dtype} -> {'/'.join(seen)}" for dtype, seen in known.output_dtypes.items() if seen != [dtype]]
    dtypes = ", ".join(known.output_dtypes or rules.dtypes) + (
        f" (returned as {', '.join(returned)})" if returned else ""
    )
    rows = [
        (
            "Contract",
            f"{rules.contract} (version {rules.version}); {dtypes}; {device}; TF32 {'on' if known.tf32 else 'off'}",
        ),
        ("Versions", ", ".join(f"{name} {number}" for name, number in _versions(result).items())),
        ("Files (sha256)", ", ".join(f"{Path(name).name} {digest[:8]}" for name, digest in files.items())),
    ]
    if known.cast_down:
        rows.append(("Precision", "a side does float32 arithmetic on float64 inputs, so those are judged as float32"))
    return rows


def provenance_data(result: Compared) -> dict[str, Any]:
    known, rules = result.provenance, result.rules
    dtypes = {
        dtype: {
            "execution": dtype,
            "output": known.output_dtypes.get(dtype, []),
            "reference": dtype if rules.is_bitwise(dtype) else "float64",
            "accumulation_assumed": "float64" if dtype == "float64" and not known.cast_down else "float32",
            "judged_as": "float32" if dtype == "float64" and known.cast_down else dtype,
        }
        for dtype in rules.dtypes
    }
    return {
        "contract": {"name": rules.contract, "version": rules.version, "roles": rules.roles},
        "versions": _versions(result),
        "device": {"requested": known.requested_device, "actual": known.device, "architecture": known.architecture},
        "dtypes": dtypes,
        "tf32": known.tf32,
        "files": {"upstream": known.upstream_files, "candidate": known.candidate_files},
    }


def _versions(result: Compared) -> dict[str, str]:
    try:
        return {"parity": version("parity-rl"), **result.provenance.versions}
    except PackageNotFoundError:
        return result.provenance.versions
