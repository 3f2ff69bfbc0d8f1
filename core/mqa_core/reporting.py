"""The logger, progress bars and number formatting. Logs and bars go to stderr."""

import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

_log_level = ContextVar("log_level", default=logging.INFO)


class _ProgressBarHandler(logging.Handler):
    """Writes above any active progress bar, at the level of the current context."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= _log_level.get():
            try:
                tqdm.write(self.format(record), file=sys.stderr)
            except OSError:  # The terminal has hung up, and the run must still save its state.
                self.handleError(record)


logger = logging.getLogger("mqa_tools")
logger.addHandler(_ProgressBarHandler())
logger.setLevel(logging.DEBUG)
logger.propagate = False


@contextmanager
def suppress_library_warnings() -> Iterator[None]:
    previous_level = logging.root.manager.disable
    logging.disable(max(previous_level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


@contextmanager
def configure_verbosity(quiet: bool, verbose: bool = False) -> Iterator[None]:
    token = _log_level.set(logging.ERROR if quiet else logging.DEBUG if verbose else logging.INFO)
    try:
        if quiet:
            with suppress_library_warnings():
                yield
        else:
            yield
    finally:
        _log_level.reset(token)


def is_quiet() -> bool:
    return _log_level.get() > logging.INFO


def create_progress_bar(title: str, items: Iterable[Any] | None = None, **settings: Any) -> "tqdm[Any]":
    """Return a bar that stays hidden if the work ends within a second."""
    return tqdm(items, desc=title, disable=is_quiet(), delay=1, mininterval=1, dynamic_ncols=True, **settings)


def format_bytes(byte_count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if byte_count < 1024:
            return f"{byte_count:.4g} {unit}"
        byte_count /= 1024
    return f"{byte_count:,.1f} TiB"
