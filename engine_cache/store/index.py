"""The index: remembered digests and counters. Losing it costs time, never correctness."""

from __future__ import annotations

import atexit
import contextlib
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from engine_cache.display import log
from engine_cache.errors import StoreError
from engine_cache.process import atomic
from engine_cache.process.forking import no_fork
from engine_cache.store.folder import Folder

if TYPE_CHECKING:
    from engine_cache.store.database import Database

T = TypeVar("T")
_MAX_IN_MEMORY = 200_000
_MAX_UNWRITTEN = 50_000
_MAX_OPEN = 16
_BRIEF_MS, _PATIENT_MS = 100, 2000
_counting = ContextVar("counting", default=True)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Leave this thread's hits and misses out of the counters, since no program asked for them."""
    token = _counting.set(False)
    try:
        yield
    finally:
        _counting.reset(token)


class Index:
    """Texts by name, in memory and, where the folder allows, on disk. No method raises."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._file = folder.root / "index" / "cache.db"
        self._database: Database | None = None
        self._inode = 0
        self._memory: dict[str, str] = {}
        # What the database has yet to take, because it was busy or its folder was not there.
        self._new_texts: dict[str, str] = {}
        self._new_counts: Counter[str] = Counter()

    def get(self, name: str) -> str | None:
        if (text := self._memory.get(name)) is None:
            stored = self._use(lambda database: database.get(name), _BRIEF_MS)
            if isinstance(stored, str) and stored == _sealed(name, stored[8:]):
                self.keep(name, text := stored[8:])
        return text

    def set(self, name: str, text: str) -> None:
        with no_fork:
            self.keep(name, text)
            if len(self._new_texts) >= _MAX_UNWRITTEN:
                del self._new_texts[next(reversed(self._new_texts))]
            self._new_texts[name] = text
            self.flush(0)

    def keep(self, name: str, text: str) -> None:
        """`set`, for this process alone."""
        if len(self._memory) >= _MAX_IN_MEMORY:
            self._memory.clear()
        self._memory[name] = text

    def count(self, **amounts: int) -> None:
        """Add to counters. If the database is busy they wait in memory, and the caller doesn't."""
        with no_fork:
            self._new_counts.update(amounts if _counting.get() else {})
            if self._database is None:  # a cache that only base caches serve needs an index too
                with contextlib.suppress(OSError, StoreError):
                    self._folder.create()
            self.flush(0)

    def counters(self, *names: str) -> dict[str, int]:
        self.flush(_PATIENT_MS)
        stored = self._use(lambda database: [database.get(name) for name in names], _PATIENT_MS)
        pairs = zip(names, stored or [0] * len(names), strict=True)
        return {name: value if isinstance(value, int) else 0 for name, value in pairs}

    def flush(self, wait_ms: int) -> None:
        def write(database: Database) -> None:
            texts = {name: _sealed(name, text) for name, text in self._new_texts.items()}
            if database.write(texts, self._new_counts):
                self.forget_unwritten()

        if self._new_texts or self._new_counts:
            self._use(write, wait_ms, write=True)

    def forget_unwritten(self) -> None:
        self._new_texts.clear()
        self._new_counts.clear()

    def close(self) -> None:
        with no_fork:
            if self._database is not None:
                self._database.close()
                self._database = None

    def _use(self, action: Callable[[Database], T], wait_ms: int, write: bool = False) -> T | None:
        with no_fork:
            from engine_cache.store.database import is_damage

            try:
                (database := self._open(create=write)).wait_up_to(wait_ms)
                return action(database)
            except BaseException as error:
                self.close()  # which ends a transaction that was cut short
                if not isinstance(error, Exception):
                    raise
                if is_damage(error) and not isinstance(error, StoreError):
                    log.debug("Starting a new index, because %s is damaged: %r", self._file, error)
                    with contextlib.suppress(OSError, StoreError):
                        if self._folder.exists():
                            self._file.unlink()
        return None

    def _open(self, create: bool) -> Database:
        from engine_cache.store.database import Database

        # The folder may have been given a newer format since this process first saw it.
        if create and self._folder.exists() and not self._file.exists():
            atomic.create(self._folder.part("index") / self._file.name, self._folder.file_mode)
        inode = self._file.stat().st_ino
        if self._database is None or inode != self._inode:
            self.close()
            self._database, self._inode = Database(self._file), inode
        return self._database


def _sealed(name: str, text: str) -> str:
    """A flipped bit in the database must not pass as another file's digest."""
    checksum = zlib.crc32(f"{name}={text}".encode(errors="replace"))
    return f"{checksum:08x}{text}"


_indexes: dict[Folder, Index] = {}


def index_of(folder: Folder) -> Index:
    """Return this process's one index for a folder, however many caches are made on it."""
    with no_fork:
        if folder not in _indexes:
            if len(_indexes) >= _MAX_OPEN:
                oldest = _indexes.pop(next(iter(_indexes)))
                oldest.flush(0)
                oldest.close()
            _indexes[folder] = Index(folder)
        return _indexes[folder]


@atexit.register
def _flush_all() -> None:
    for index in list(_indexes.values()):
        index.flush(_BRIEF_MS)


def _leave_to_parent() -> None:
    for index in _indexes.values():
        index.close()
        index.forget_unwritten()


os.register_at_fork(after_in_child=_leave_to_parent)
