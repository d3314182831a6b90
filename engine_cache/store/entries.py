"""Entries: a folder with one file and the description that vouches for it."""

import contextlib
import errno
import json
import mmap
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from typing import Any, cast

from engine_cache.errors import ParamsError
from engine_cache.process.resources import raise_if_short
from engine_cache.spec import limits
from engine_cache.spec.key import Key, sha256_of
from engine_cache.store import digests
from engine_cache.store.fields import Fields
from engine_cache.store.file_times import WORTH_WAITING_BYTES
from engine_cache.store.folder import FORMAT, Folder
from engine_cache.store.index import Index, index_of
from engine_cache.store.pins import Pin
from engine_cache.store.readers import EVERYBODY, NOBODY, Readers

DESCRIPTION_FILE = "manifest.json"
NEXT_FILE = "next.json"  # the description of a file that is taking the place of an entry's
_LONG_DESCRIPTION_BYTES = 2**13
# Each kind of entry, and the name of its file.
FILES = {
    "engine": "engine.plan",
    "statistics": "statistics.npz",
    "runtime": "runtime.cache",
    "timing": "timing.cache",
    "choice": "choice.json",
    "name": "name.json",
    "graph": "graph.tar",
    "cases": "cases.npz",
    "verdict": "verdict.json",
    "reads": "reads.json",
    "split": "parts.bin",
}
DIGEST = re.compile("[0-9a-f]{64}")
SHORTEST_PREFIX = 6  # of a key that a user gives to pack or remove its entry
Identity = tuple[str, str]  # an entry's kind and key


class DamagedError(Exception):
    """An entry is not what its description says. The message tells how."""


@dataclass(frozen=True)
class Entry:
    folder: Path
    description: Mapping[str, Any] = field(repr=False)
    pin: Pin | None = field(default=None, repr=False, compare=False)

    @property
    def kind(self) -> str:
        return str(self.description["kind"])

    @property
    def path(self) -> Path:
        return self.folder / FILES[self.kind]

    @property
    def key(self) -> Key:
        return Key(self.description["parts"], self.description["labels"])

    def read(self) -> bytes:
        """Return the file's bytes, checked afresh."""
        return bytes(self.read_buffer())

    def read_buffer(self) -> memoryview:
        """`read` for a large file: into huge pages, since faulting small ones is most of a read."""
        try:
            with digests.open_file(self.path) as file:
                size = min(os.fstat(file.fileno()).st_size, self.description["size"])
                pages = mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE)  # one more shows if it has grown
                with contextlib.suppress(OSError):  # a kernel without them
                    pages.madvise(mmap.MADV_HUGEPAGE)
                data = memoryview(pages)[: cast(BufferedReader, file).readinto(pages)]
        except OSError as error:
            raise_if_short(error)
            raise DamagedError(f"{self.path.name} can't be read: {error.strerror}") from None
        self.require_checksum(digests.new_checksum(data).hexdigest())
        return data

    def verify(self) -> None:
        """Check the file afresh, without holding it in memory."""
        try:
            self.require_checksum(digests.checksum_of(self.path))
        except OSError as error:
            raise_if_short(error)
            raise DamagedError(f"{self.path.name} can't be read: {error.strerror}") from None

    def has_content_of(self, other: Path) -> bool:
        with contextlib.suppress(OSError), digests.open_file(other) as file:
            same_size = os.fstat(file.fileno()).st_size == self.description["size"]
            return bool(same_size and digests.checksum(file) == self.description["checksum"])
        return False

    def require_checksum(self, actual: str) -> None:
        if actual != self.description["checksum"]:
            raise DamagedError(f"{self.path.name} does not match its checksum")


def parse_description(text: bytes, kind: str, digest: str) -> dict[str, Any]:
    """Return a description, if it is unaltered and belongs to this kind and key."""
    try:
        description = limits.parse_json(text)
        body = {name: value for name, value in description.items() if name != "seal"}
        whole = description["seal"] == sha256_of(body)
        identity = description["format"], description["kind"], description["key"]
    except (ValueError, KeyError, AttributeError, RecursionError):
        raise DamagedError("its description is not whole") from None
    if not whole:
        raise DamagedError("its description was altered")
    if identity != (FORMAT, kind, digest):
        raise DamagedError("its description belongs to another entry or format")
    return dict(description)


def read_entry(folder: Path) -> Entry:
    """Read the entry in KIND/DIGEST without checking its file. Raises OSError if there is none."""
    return half_installed(folder) or described_by(folder / DESCRIPTION_FILE)


def half_installed(
    folder: Path, checksum_of: Callable[[Path], str] = digests.checksum_of, pin: Pin | None = None
) -> Entry | None:
    """Return an entry whose file is in place, and whose description is still the next one."""
    with contextlib.suppress(OSError, DamagedError):
        entry = described_by(folder / NEXT_FILE, pin)
        entry.require_checksum(checksum_of(entry.path))
        return entry
    return None


def described_by(path: Path, pin: Pin | None = None, index: Index | None = None) -> Entry:
    """Return the entry as one description in its folder has it.

    The index remembers which long descriptions are whole, so that a hit need not parse a model's
    list of layers.
    """
    with digests.open_file(path) as file:
        text = file.read(min(os.fstat(file.fileno()).st_size, limits.DESCRIPTION.most))
    folder = path.parent
    kind, digest = folder.parent.name, folder.name
    if index is None or len(text) < _LONG_DESCRIPTION_BYTES:
        return Entry(folder, parse_description(text, kind, digest), pin)
    row = f"whole description:{digests.new_checksum(text).hexdigest()}"
    if index.get(row) == f"{kind}/{digest}":
        return Entry(folder, Fields(text), pin)
    description = parse_description(text, kind, digest)
    with contextlib.suppress(ValueError):  # it is laid out in another way
        if Fields(text) == description:
            index.set(row, f"{kind}/{digest}")
    return Entry(folder, description, pin)


def entry_folders(folder: Folder, kind: str) -> Iterator[Path]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder.root / kind) as children:
        for child in children:
            if DIGEST.fullmatch(child.name) and child.is_dir(follow_symlinks=False):
                yield Path(child.path)


def by_prefix(prefix: str, stored: Iterable[Identity]) -> Identity | None:
    """Return the one entry whose key starts with some digits, as a user types them."""
    matches = {each for each in stored if each[1].startswith(prefix.strip().lower())}
    if len(matches) > 1:
        raise ParamsError(f"{len(matches)} keys start with {prefix}.", "Give more digits.")
    return matches.pop() if matches else None


def list_entries(folder: Folder, kind: str) -> Iterator[Entry]:
    """Yield the entries whose descriptions are whole."""
    for path in entry_folders(folder, kind) if folder.exists() else ():
        with contextlib.suppress(OSError, DamagedError):
            yield read_entry(path)


def describe(file: Path, kind: str, key: Key, details: Mapping[str, Any]) -> dict[str, Any]:
    """Make the description of a finished file. The details may have its checksum already."""
    body = {
        "format": FORMAT,
        "kind": kind,
        "key": key.digest,
        "parts": dict(key.parts),
        "labels": dict(key.labels),
        "size": file.stat().st_size,
        "checksum": details.get("checksum") or digests.checksum_of(file),
        "created": time.time(),
        **details,
    }
    body = json.loads(json.dumps(body))
    return {**body, "seal": sha256_of(body)}


def loose(folder: Path, kind: str, key: Key, data: bytes, details: Mapping[str, Any]) -> Entry:
    """Write an entry outside the cache, in a new folder, for a bundle."""
    folder.mkdir()
    (folder / FILES[kind]).write_bytes(data)
    return Entry(folder, describe(folder / FILES[kind], kind, key, details))


def install(
    folder: Folder, file: Path, description: Mapping[str, Any], readers: Readers | None = None
) -> Entry:
    """Move a file from a scratch folder into place. The caller holds the key's lock.

    Where no source at hand says who the `readers` are, the description does.
    """
    readers = readers or (NOBODY if description.get("private") else EVERYBODY)
    kind = description["kind"]
    aside = file.parent / f"entry-{os.urandom(6).hex()}"
    folder.make_folder(aside)
    file.rename(aside / FILES[kind])
    (aside / DESCRIPTION_FILE).write_text(json.dumps(description, indent=1) + "\n")
    for name in (FILES[kind], DESCRIPTION_FILE):
        folder.set_readers(aside / name, readers)
        sync(aside / name)
    sync(aside)
    if description["size"] >= WORTH_WAITING_BYTES:  # or every waiter would read it through
        digests.remember_checksum(index_of(folder), aside / FILES[kind], description["checksum"])

    final = folder.part(kind) / description["key"]
    try:
        aside.rename(final)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        # An older entry keeps its folder, and so its holders' pins. After each of these steps
        # a description there vouches for the file, so neither a reader nor a kill does harm.
        if half_installed(final):
            (final / NEXT_FILE).replace(final / DESCRIPTION_FILE)
        (aside / DESCRIPTION_FILE).replace(final / NEXT_FILE)
        (aside / FILES[kind]).replace(final / FILES[kind])
        (final / NEXT_FILE).replace(final / DESCRIPTION_FILE)
    pin = Pin.take(final)
    sync(final.parent)
    return Entry(final, description, pin)


def remove(folder: Folder, path: Path) -> None:
    """Delete our files, and the folder unless somebody put more into it."""
    ours = {DESCRIPTION_FILE, NEXT_FILE, FILES[path.parent.name]}
    if {file.name for file in path.iterdir()} <= ours:
        # All at once, so that a kill leaves a leftover and not half an entry.
        with contextlib.suppress(OSError):  # a full disk may have no room for the new name
            path = path.rename(folder.part("staging") / os.urandom(12).hex())
    for name in ours:
        (path / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        path.rmdir()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
