"""torch.save's files, loaded as weights only. This is the one module of the command that imports torch."""

import pickle
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from parity_cli.readers.documents import read_document
from parity_cli.readers.fields import Roles
from parity_cli.readers.limits import MAX_JSON_BYTES, MAX_WHOLE_BYTES
from parity_cli.readers.model import Chunk
from parity_stubs.errors import ParityError

MAX_DEPTH = 32
# What a Python object counts for, in bytes, against the limit on a file's unpacked size.
_OBJECT_BYTES = 8
_MAX_EXPANSION = 16


def read(path: Path, roles: Roles) -> Iterator[Chunk]:
    return read_document(path, _without_tensors(path, _load(path)), roles)


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            members = zipfile.ZipFile(file).infolist()
            if any(member.compress_type != zipfile.ZIP_STORED for member in members):
                raise ValueError("it is compressed")
            if any(member.filename.endswith(".pkl") and member.file_size > MAX_JSON_BYTES for member in members):
                raise ValueError(f"its Python objects are past the limit of {MAX_JSON_BYTES >> 20} MiB")
            with warnings.catch_warnings(action="ignore"):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            raise ParityError(
                f"{path} is damaged, or holds objects that only pickle could load, and parity loads weights only. "
                "Save a plain dict of tensors, such as dict(batch.batch) for verl's DataProto."
            ) from None
        except Exception as error:  # torch's unpickler lets through whatever a damaged stream provokes
            why = str(error).partition("\n")[0][:200]
            raise ParityError(f"{path} cannot be read as a file from torch.save ({why}).") from None


def _without_tensors(path: Path, document: Any) -> Any:
    """Turn tensors into arrays. Shared references and strides of 0 let a tiny file stand for a huge one, so count."""
    limit = max(MAX_WHOLE_BYTES, _MAX_EXPANSION * path.stat().st_size)
    spent = 0

    def convert(value: Any, depth: int) -> Any:
        nonlocal spent
        if isinstance(value, torch.Tensor):
            spent += value.numel() * value.element_size()
        elif isinstance(value, dict | list | tuple):
            spent += _OBJECT_BYTES * (len(value) + 16)
        else:
            return value
        if spent > limit or depth > MAX_DEPTH:
            raise ParityError(
                f"{path} is past a limit: {MAX_DEPTH} levels of nesting, or {_MAX_EXPANSION} times its size unpacked."
            )
        if isinstance(value, torch.Tensor):
            return _array(value)
        if isinstance(value, dict):
            return {key: convert(item, depth + 1) for key, item in value.items() if isinstance(key, str)}
        if set(map(type, value)) <= {int, float, bool}:
            return value
        return [convert(item, depth + 1) for item in value]

    return convert(document, 0)


def _array(tensor: torch.Tensor) -> Any:
    if tensor.is_nested:
        return [_array(row) for row in tensor.unbind()]
    if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_quantized or tensor.is_meta:
        return tensor.dtype  # fits no role, and is harmless in a field that nobody asks for
    try:
        array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    except TypeError:  # float8, and other types that numpy lacks
        return tensor.dtype
    return array if array.ndim else array.item()
