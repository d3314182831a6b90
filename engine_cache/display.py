"""Text for people: the log, and one status line on a terminal."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterable


def _encodable(record: logging.LogRecord) -> bool:
    """Escape a file name that is not UTF-8, on which the user's own handlers would fail."""
    message = record.getMessage()
    if (escaped := message.encode(errors="backslashreplace").decode()) != message:
        record.msg, record.args = escaped, ()
    return True


log = logging.getLogger("engine_cache")
log.addFilter(_encodable)

CLEAR_LINE = "\r\x1b[K"


def printable(text: object) -> str:
    """Escape control characters, so that a name from a model can't drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def first_few(texts: Iterable[str]) -> str:
    """Join five at most, and say how many more there are."""
    items = list(texts)
    return ", ".join(items[:5]) + (f" and {len(items) - 5} more" if len(items) > 5 else "")


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024 or unit == "GiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


class StatusLine:
    """Shows what a slow step is doing and for how long. Silent unless stderr is a terminal."""

    def __init__(self) -> None:
        self._enabled = (
            threading.current_thread() is threading.main_thread()
            and sys.stderr is not None
            and sys.stderr.isatty()
            and os.environ.get("TERM") != "dumb"
        )
        self._start = time.monotonic()
        self._shown = ""

    def show(self, text: str) -> None:
        if self._enabled:
            line = printable(f"[{time.monotonic() - self._start:.0f} s] {text}".replace("\n", " "))
            self._write(line[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1])

    def close(self) -> None:
        self._write("")

    def _write(self, line: str) -> None:
        if line != self._shown:
            self._shown = line
            with contextlib.suppress(OSError):
                print(CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
