"""A recording on disk: gzipped JSON lines. A header with a checksum, what was recorded, then one answer a line."""

from __future__ import annotations

import gzip
import hashlib
import io
import json
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from parity_cli.files import write_whole
from parity_cli.stored.codec import DAMAGE, Decoder, check_family, check_header, encode
from parity_harness.case import Array
from parity_harness.stored import Answer, Recording
from parity_stubs.errors import ParityError
from parity_stubs.text import read_bytes

VERSION = 1
SHIPPED = Path(__file__).parent.parent / "data" / "prime-rl-default.parity"
MAX_BYTES, MAX_UNPACKED_BYTES = 128 << 20, 256 << 20
_SCALE_BITS = np.uint64(2**44 - 1)


def write_recording(path: Path, recording: Recording) -> int:
    """Return the size in bytes."""
    records = [replace(recording, answers=()), *map(_compact, recording.answers)]
    body = b"".join(_line(encode(record, readable=False)) for record in records)
    text = _line({"format": "parity-recording", "version": VERSION, "sha256": hashlib.sha256(body).hexdigest()}) + body
    if len(text) > MAX_UNPACKED_BYTES:
        raise ParityError(f"The recording would pass the limit of {MAX_UNPACKED_BYTES >> 20} MiB. Use fewer --seeds.")
    data = gzip.compress(text, mtime=0)
    write_whole(path, data)
    return len(data)


def read_recording(path: Path) -> Recording:
    data, decode = read_bytes(path, MAX_BYTES), Decoder()
    if data.startswith(b"version https://git-lfs"):
        raise ParityError(f"{path} is a Git LFS pointer, not the recording itself. Run `git lfs pull`.")
    if not data.startswith(b"\x1f\x8b"):
        raise ParityError(f"{path} is not a parity recording. `parity record` makes one.")
    try:
        text = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_UNPACKED_BYTES + 1)
        if len(text) > MAX_UNPACKED_BYTES:
            raise ParityError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MiB.")
        lines = io.BytesIO(text)
        header = json.loads(lines.readline())
        check_header(header, path, "recording", VERSION)
        if hashlib.sha256(memoryview(text)[lines.tell() :]).hexdigest() != header["sha256"]:
            raise ValueError("its content does not match its checksum")
        recording = decode(json.loads(lines.readline()), Recording)
        answers = tuple(decode(json.loads(line), Answer) for line in lines)
    except (OSError, EOFError, zlib.error, *DAMAGE) as error:
        raise ParityError(f"The recording {path} is damaged ({error}). Make it again with `parity record`.") from None
    check_family(recording.interface, path)
    return replace(recording, answers=answers)


def _line(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def _compact(answer: Answer) -> Answer:
    """Round each scale up to nine bits, which is all that an allowance needs."""

    def rounded(scale: Array | None) -> Array | None:
        if scale is None:
            return None
        bits = np.nan_to_num(np.atleast_1d(scale)).astype(np.float64).view(np.uint64)
        return ((bits + _SCALE_BITS) & ~_SCALE_BITS).view(np.float64).reshape(np.shape(scale))

    known = answer.expectation
    scales = {"value_scale": rounded(known.value_scale), "gradient_scale": rounded(known.gradient_scale)}
    return replace(answer, expectation=replace(known, **scales))  # type: ignore[arg-type]
