"""Reading a file once, and remembering the result for as long as the file stays the same."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, cast

from engine_cache.process.forking import no_fork
from engine_cache.spec.limits import open_file as open_file
from engine_cache.store import file_times
from engine_cache.store.index import Index

# The purpose under which entries' own files are remembered. Nobody maps those to write.
_CHECKSUM = "checksum"
_MOST_READS = 3
_NEW_SECONDS = 2


class FileChangedError(Exception):
    """A file changed while it was being used. The request starts again."""


def signature(info: os.stat_result) -> str:
    return f"{info.st_dev}:{info.st_ino}:{info.st_size}:{info.st_mtime_ns}:{info.st_ctime_ns}"


def sha256(file: BinaryIO) -> str:
    return hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()


def new_checksum(data: bytes | memoryview = b"") -> "hashlib._Hash":
    with no_fork:
        import xxhash
    return xxhash.xxh3_128(data)  # type: ignore[return-value]


def checksum(file: BinaryIO) -> str:
    return hashlib.file_digest(cast(BufferedReader, file), new_checksum).hexdigest()


def checksum_of(path: Path) -> str:
    with open_file(path) as file:
        return checksum(file)


def remembered(
    index: Index, path: Path, purpose: str, read: Callable[[BinaryIO], str]
) -> tuple[str, str]:
    """Return what `read` makes of a file, and the signature of the file that it was made from."""
    # Opening, unlike stat, makes NFS ask the server for the file's current times.
    with open_file(path) as file:
        info = os.fstat(file.fileno())
        before = signature(info)
        # The first release remembered digests without syncing, and under names without that word.
        name = f"{purpose}:{before}" if purpose == _CHECKSUM else f"synced {purpose}:{before}"
        if known := index.get(name):
            return known, before
        times_vouch = file_times.settle(info) and (
            purpose == _CHECKSUM or file_times.expose_mapped_writes(file)
        )
        _let_writes_finish(file)
        try:
            result = read(file)
        finally:
            if signature(os.fstat(file.fileno())) != before:
                raise FileChangedError(path)
    if times_vouch:
        (index.keep if purpose == _CHECKSUM and _is_in_demand(info) else index.set)(name, result)
    return result, before


def _is_in_demand(info: os.stat_result) -> bool:
    """All who waited for a small entry read it at once. They would queue to write the same row."""
    is_new = 0 <= time.time() - info.st_ctime < _NEW_SECONDS
    return is_new and info.st_size < file_times.WORTH_WAITING_BYTES


def stored_checksum(index: Index, path: Path) -> str:
    """Return the checksum of an entry's file, which is read again if its times change meanwhile.

    A new link or mode changes them too, as when a backup is made, and is no damage.
    """
    for _ in range(_MOST_READS - 1):
        with contextlib.suppress(FileChangedError):
            return remembered(index, path, _CHECKSUM, checksum)[0]
    return remembered(index, path, _CHECKSUM, checksum)[0]


def remember_checksum(index: Index, path: Path, known: str) -> None:
    with contextlib.suppress(FileChangedError):  # then its first reader computes it
        remembered(index, path, _CHECKSUM, lambda file: known)


def is_remembered(index: Index, path: Path) -> bool:
    """Whether a file's digest can be had without reading it."""
    with contextlib.suppress(OSError):
        return bool(index.get(f"synced sha256:{signature(path.stat())}"))
    return False


def forget_checksum(index: Index, path: Path) -> None:
    """Have the next hit read an entry's file again, which has decayed under the same times."""
    with contextlib.suppress(OSError):
        index.set(f"{_CHECKSUM}:{signature(path.stat())}", "")


def _let_writes_finish(file: BinaryIO) -> None:
    """A write sets the times as it starts, however long it takes. This seek waits for its end."""
    with contextlib.suppress(OSError):
        os.lseek(file.fileno(), 0, os.SEEK_DATA)
        os.lseek(file.fileno(), 0, os.SEEK_SET)
