"""How much the readers take at a time, and where they refuse. docs/data-files.md states the same figures."""

from pathlib import Path

from parity_stubs.errors import ParityError

# Small enough that a chunk's float64 temporaries stay in the processor's cache.
CHUNK_TOKENS = 1 << 16
CHUNK_ROWS = 4096

MAX_ROW_TOKENS = 1 << 21
MAX_JSON_BYTES = 64 << 20
MAX_JSON_VALUES = 5_000_000
MAX_HEADER_BYTES = 16 << 20
MAX_WHOLE_BYTES = 128 << 20
MAX_LABEL_BYTES = 4096
MAX_EXPANSION = 500


def refuse_crowded_json(text: bytes, where: object) -> None:
    """Refuse JSON with too many values, each of which takes many times its size in memory."""
    if text.count(b",") > MAX_JSON_VALUES:
        raise ParityError(f"{where} is past the limit of {MAX_JSON_VALUES:,} JSON values. Use parquet or safetensors.")


def refuse_bomb(path: Path, unpacked: int, expansion: int = MAX_EXPANSION) -> None:
    """Refuse a file that unpacks to far more than its size. Padding packs very well, so small files are let be."""
    size = path.stat().st_size
    if unpacked > max(MAX_WHOLE_BYTES, expansion * size):
        raise ParityError(
            f"{path} has {size:,} bytes but unpacks to {unpacked:,}, past the limit of {expansion} times its size. "
            "If it is real data, save it uncompressed or without its padding."
        )
