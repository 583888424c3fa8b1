"""Keeps warnings readable while a progress bar is on the screen."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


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
