"""The index where diskcache alone falls short: under Ctrl-C, read-only, and in odd folders."""

import gc
import itertools
import sys
import time
from functools import partial

import diskcache
import pytest

from engine_cache.store import digests, index
from engine_cache.store.database import Database
from engine_cache.store.folder import Folder
from engine_cache.store.index import Index
from tests.support import conv_model, save


def interrupted_at(step, action):
    """Run an action with Ctrl-C at one step of its library code. Says whether it got that far."""
    steps = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(("diskcache/core.py", "contextlib.py")):
            return None
        if next(steps) == step:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    gc.disable()  # or an unrelated generator's clean-up could take the interrupt
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
        gc.enable()
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_a_write_leaves_no_lock_and_a_count_off_by_one_at_most(tmp_path):
    index, other, before = Index(Folder(tmp_path)), Index(Folder(tmp_path)), 1
    index.count(hits=1)
    for step in itertools.count():
        if not interrupted_at(step, partial(index.count, hits=1, **{f"new {step}": 1})):
            break
        other.count(misses=1)
        assert other.counters("misses") == {"misses": step + 1}
        index.count(hits=1)
        now = index.counters("hits")["hits"]
        assert now - before in (2, 3), step
        before = now
    index.close()
    other.close()
    gc.collect()
    assert step > 20


def test_an_index_that_is_read_only_is_read_and_left_alone(tmp_path):
    writer = Index(Folder(tmp_path))
    writer.count(hits=1)
    writer.set("name", "text")
    writer.close()
    data = bytearray((file := next(tmp_path.rglob("cache.db"))).read_bytes())
    data[18] = 3  # SQLite's own mark of a read-only file, since modes don't bind root
    file.write_bytes(data)
    reader = Index(Folder(tmp_path))
    reader.count(hits=1)
    reader.set("other", "text")
    assert (reader.get("name"), reader.counters("hits")) == ("text", {"hits": 1})
    assert file.read_bytes() == data


def test_the_index_of_the_first_release_is_taken_up(tmp_path):
    """That release made it in this way."""
    (folder := Folder(tmp_path)).create()
    with diskcache.Cache(folder.part("index"), sqlite_journal_mode="memory") as old:
        old.incr("hits", 7)
    index = Index(folder)
    index.count(hits=1)
    index.count(hits=1, misses=1)
    assert index.counters("hits", "misses") == {"hits": 9, "misses": 1}


def test_a_variable_in_the_folders_name_leads_nowhere_else(tmp_path, monkeypatch):
    monkeypatch.setenv("PLACE", "elsewhere")
    Index(Folder(tmp_path / "$PLACE")).count(hits=1)
    assert [path.name for path in tmp_path.glob("*[eE]")] == ["$PLACE"]


def test_those_who_waited_for_a_build_add_no_rows(cache, tmp_path, monkeypatch):
    def hit_as_another_process(new_seconds):
        monkeypatch.setattr(digests, "_NEW_SECONDS", new_seconds)
        monkeypatch.setattr(index, "_indexes", {})
        assert cache.get(model).hit

    model, added = save(conv_model(batch=1), tmp_path / "m.onnx"), []
    time.sleep(0.05)  # a tick, after which a file's times vouch for it
    monkeypatch.setattr(digests, "_NEW_SECONDS", 1e6)
    cache.get(model)
    time.sleep(0.05)
    monkeypatch.setattr(Database, "_add_rows", lambda _, *rows: added.append(rows) or True)
    hit_as_another_process(new_seconds=1e6)
    assert not added and cache.stats().hits == 1
    hit_as_another_process(new_seconds=0)
    assert [name.partition(":")[0] for texts, _ in added for name in texts] == ["checksum"]
