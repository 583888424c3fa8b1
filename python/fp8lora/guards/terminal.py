"""Keeps a terminal readable: from what file names and completions hold, and beside a bar."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

# Controls other than tab and newline, what reorders text or breaks lines, and half characters.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """The text with such characters spelled out, in the notation that JSON reads back."""
    return _ACTIVE.sub(lambda match: f"\\u{ord(match[0]):04x}", str(text))


def size_text(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


@contextmanager
def messages_above_bars() -> Iterator[None]:
    """Any library's log lines and warnings get lines of their own, and tqdm's bars move down."""
    emit, show = logging.StreamHandler.emit, warnings.showwarning
    # With the lock, a forked worker that is killed while it logs would block its parent.
    above_bars = tqdm.external_write_mode(sys.stderr, nolock=True)

    # tqdm's own redirection misses warnings, later handlers and a program that has no handler.
    def emit_above(handler: logging.StreamHandler, record: logging.LogRecord) -> None:
        is_console = handler.stream in (sys.stdout, sys.stderr)
        (above_bars(emit) if is_console else emit)(handler, record)

    logging.StreamHandler.emit = emit_above  # type: ignore[method-assign,assignment]
    warnings.showwarning = above_bars(show)
    try:
        yield
    finally:
        logging.StreamHandler.emit = emit  # type: ignore[method-assign]
        warnings.showwarning = show
