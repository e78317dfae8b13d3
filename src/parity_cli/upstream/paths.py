"""Upstream's files in a folder or in a wheel."""

import re
import zipfile
import zlib
from pathlib import Path

from parity_stubs.errors import ParityError
from parity_stubs.tree import (
    MAX_FILE_BYTES,
    MAX_PACKAGE_DEPTH,
    MAX_SNAPSHOT_BYTES,
    SOURCE_SUFFIXES,
    Files,
    Folder,
    Snapshot,
)

# An installer puts what is under these beside the rest of the wheel.
_INSTALL_FOLDER = re.compile(r"^[^/]+\.data/(purelib|platlib)/")


def open_path(path: Path) -> Files:
    if path.is_dir():
        return Folder(path)
    if not path.exists():
        raise ParityError(f"{path} does not exist. --upstream-path takes a folder or a wheel.")
    try:
        with zipfile.ZipFile(path) as wheel:
            return _unpack(wheel, path)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise ParityError(f"{path} is neither a folder nor a readable wheel: {error}.") from None


def _unpack(wheel: zipfile.ZipFile, path: Path) -> Snapshot:
    """Read the sources into memory. zipfile yields no more than a member's stated size, so that can be trusted."""
    for member in wheel.infolist():
        name = member.filename
        if name.startswith("/") or "\\" in name or ".." in name.split("/"):
            raise ParityError(f"{path} holds the path {name!r}, which leaves its folder. It is not a valid wheel.")
        if name.count("/") > MAX_PACKAGE_DEPTH:
            raise ParityError(f"{path} nests folders more than {MAX_PACKAGE_DEPTH} deep, which is over the limit.")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile cannot bound the others
            raise ValueError(f"{name} is neither stored nor deflated")
        wheel.open(member).close()  # which holds the name against its second copy: a damaged one would hide a file
    members = [member for member in wheel.infolist() if member.filename.endswith(SOURCE_SUFFIXES)]
    sizes = [member.file_size for member in members]
    if max(sizes, default=0) > MAX_FILE_BYTES or sum(sizes) > MAX_SNAPSHOT_BYTES:
        raise ParityError(
            f"{path} unpacks to more than the limit: {MAX_FILE_BYTES >> 20} MiB for a source file, "
            f"and {MAX_SNAPSHOT_BYTES >> 20} MiB for all."
        )
    contents = {}
    for member in members:
        with wheel.open(member) as file:
            contents[_INSTALL_FOLDER.sub("", member.filename)] = file.read(MAX_FILE_BYTES + 1)
    return Snapshot(contents)
