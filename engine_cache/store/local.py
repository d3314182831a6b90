"""Finding an entry on this machine: in the cache folder, then in the base caches under it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from engine_cache.events import Events
from engine_cache.process.forking import no_fork
from engine_cache.process.resources import raise_if_short
from engine_cache.spec.settings import Settings
from engine_cache.store import digests, entries
from engine_cache.store.entries import DamagedError, Entry
from engine_cache.store.folder import Folder
from engine_cache.store.index import Index, index_of
from engine_cache.store.pins import Pin
from engine_cache.store.replacement import read_whole

if TYPE_CHECKING:
    from engine_cache.store.bulk import Bulk
    from engine_cache.store.catalog import Catalog, Part

_MOST_COMPARED = 8


class LocalTiers:
    def __init__(self, settings: Settings, events: Events | None = None) -> None:
        self.settings, self.events = settings, events or Events()
        self.folder = Folder(settings.folder, settings.shared)
        self.local = (self.folder, *map(Folder, settings.layers))
        for folder in self.local:
            folder.exists()
        self.sources: Collection[Path] = ()
        self.bulk: Bulk | None = None

    def for_sources(self, sources: Collection[Path]) -> Self:
        """Return these tiers, with what is written to them no more readable than some files."""
        tiers = object.__new__(type(self))  # every hit comes through here, and `copy` is slow
        vars(tiers).update(vars(self), sources=sources)
        return tiers

    @property
    def index(self) -> Index:
        return index_of(self.folder)

    def count_hit(self, entry: Entry, label: str, origin: str, seconds: float) -> None:
        self.index.count(hits=1, saved_ms=round(1000 * entry.description["seconds"]))
        self.events.emit("hit", label, entry.description["key"], seconds, origin)

    def count_miss(self, label: str, digest: str, seconds: float) -> None:
        # A new counter is slow to make, and all who wait for this build would make it at once.
        self.index.count(misses=1, hits=0, saved_ms=0)
        self.events.emit("miss", label, digest, seconds)

    def absent_bases(self) -> Iterator[Folder]:
        return (base for base in self.local[1:] if not base.exists())

    def find(self, kind: str, digest: str, unless: Entry | None = None) -> Entry | None:
        """Return a whole local entry, pinned. It takes no lock and needs no write access.

        `unless` is an entry that turned out to be unusable, and is passed over.
        """
        for folder in self.local:
            with contextlib.suppress(DamagedError):
                entry = self.inspect(folder, kind, digest)
                if entry and not (unless and entry.description == unless.description):
                    return entry
        return None

    def hold(self, entry: Entry) -> Entry:
        """Return an entry that is safe to keep among thousands, while work in bulk goes on."""
        return self.bulk.hold(entry) if self.bulk else entry

    def inspect(self, folder: Folder, kind: str, digest: str) -> Entry | None:
        """Return a folder's entry, or None if it has none. Raises DamagedError."""
        path = folder.root / kind / digest
        pin = Pin.take(path) if folder.exists() else None
        if pin is None:
            return None
        index = self.index
        try:
            return read_whole(path, partial(digests.stored_checksum, index), pin, index)
        except PermissionError as error:
            raise DamagedError(
                f"it can't be read: {error}. An entry is as private as its sources, so open those "
                "to this user (chmod a+r) where it is built or unpacked"
            ) from None
        except (OSError, digests.FileChangedError) as error:
            if isinstance(error, OSError):
                raise_if_short(error)
            raise DamagedError(f"it can't be read: {error}") from None

    def having(self, kind: str, name: str, part: str) -> Iterator[Entry]:
        """Yield the entries with a certain part in their key, without checking their files."""
        for catalog in self._catalogs(kind):
            found = catalog.having(self.index, (name, part))
            yield from (entry for entry in found if entry.key.parts.get(name) == part)

    def nearest(
        self, kind: str, any_of: "Sequence[Part]", parts: Mapping[str, str]
    ) -> Iterator[Entry]:
        """Of the entries with one of some parts, yield the few that are most like a key."""
        for catalog in self._catalogs(kind):
            yield from catalog.nearest(self.index, any_of, parts, _MOST_COMPARED)

    def note_new_engines(self) -> None:
        """Read their descriptions now, so that no miss has to, even in a read-only image."""
        for catalog in self._catalogs("engine"):
            catalog.refresh(self.index)

    def _catalogs(self, kind: str) -> "Iterator[Catalog]":
        with no_fork:
            from engine_cache.store.catalog import catalog_of

        return (catalog_of(folder.root / kind) for folder in self.local if folder.exists())

    def list(self, kind: str) -> Iterator[Entry]:
        for folder in self.local:
            yield from entries.list_entries(folder, kind)
