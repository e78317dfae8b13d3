"""Real logprobs, writers for every data format, and a quick way to run the two commands that read them."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from click.testing import CliRunner
from pyarrow import feather
from safetensors.numpy import save_file

from parity_cli.main import cli
from support import ROOT, Run

REAL = ROOT / "tests" / "data" / "logprobs"
PRIME_RL = ("trainer_logprobs", "inference_logprobs", "loss_mask")
SUFFIXES = ("jsonl", "json", "npz", "safetensors", "parquet", "pt")


def real(name):
    """Return a real dump's trainer, sampler and mask."""
    with np.load(REAL / f"{name}.npz") as arrays:
        return tuple(arrays[field] for field in PRIME_RL)


def named(arrays, names=PRIME_RL):
    return dict(zip(names, arrays, strict=True))


def gaps(d):
    """Return one row in float64 whose trainer-minus-sampler is exactly `d`."""
    d = np.array([d], float)
    return named((np.minimum(d, 0), np.minimum(-d, 0), np.ones(d.shape, bool)))


def records(columns):
    plain = {name: [np.asarray(cell).tolist() for cell in cells] for name, cells in columns.items()}
    return [dict(zip(plain, cells, strict=True)) for cells in zip(*plain.values(), strict=True)]


def write_lines(path, rows):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write(path, columns):
    """Save columns, each an array or a list of rows, in the format that the suffix names."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    match path.suffix:
        case ".jsonl":
            write_lines(path, records(columns))
        case ".json":
            path.write_text(json.dumps(records(columns)))
        case ".npz":
            np.savez(path, **columns)
        case ".safetensors":
            save_file({name: np.ascontiguousarray(cells) for name, cells in columns.items()}, path)
        case ".parquet":
            pq.write_table(pa.table({name: list(cells) for name, cells in columns.items()}), path)
        case ".feather":
            feather.write_feather(pa.table({name: list(cells) for name, cells in columns.items()}), path)
        case ".csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([list(columns), *(row.values() for row in records(columns))])
        case ".pt":
            import torch

            def tensors(cells):
                if isinstance(cells, list):
                    return [cell if isinstance(cell, str) else torch.tensor(cell) for cell in cells]
                return torch.tensor(cells)

            torch.save({name: tensors(cells) for name, cells in columns.items()}, path)
    return path


def run(*args):
    """Run `parity ARGS` in this process. No run may end in an internal error."""
    done = CliRunner().invoke(cli, [*map(str, args), "--json", "-"], standalone_mode=False, catch_exceptions=False)
    assert "parity itself failed" not in done.output, done.output
    return Run(done.return_value, done.stderr, "", json.loads(done.stdout))


def warned(done):
    return " ".join(warning["message"] for warning in done.json["warnings"])


def refused(*args):
    """Return the message of a run that must end with no verdict."""
    done = run(*args)
    assert (done.code, done.json["verdict"]) == (2, "error"), done.output
    return done.json["error"]
