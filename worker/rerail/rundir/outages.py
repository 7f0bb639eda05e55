"""Waiting for storage that does not answer, or is full.

A command tries for some seconds. A worker waits for an hour, and says what for, except in work that can be left out.
"""

import contextlib
import errno
import functools
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

from rerail.text import plain, warn

BRIEF_SECONDS = 3.0
LONG_SECONDS = 3600.0
DENIED_SECONDS = 120.0
"""A new identity's rights can take that long to arrive. After that, they are taken to be wrong."""

_AWAY = (errno.EIO, errno.ESTALE, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_FULL = (errno.ENOSPC, errno.EDQUOT)


P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


class DeniedError(PermissionError):
    """An object store has refused the credentials."""


class _Thread(threading.local):
    once = False

    def __init__(self) -> None:
        self.needed: Callable[[], bool] = lambda: True


_thread = _Thread()
_patient, _over = threading.Event(), threading.Event()
_waits: dict[int, str] = {}
"""By thread."""
_last_wait = -math.inf
_jitter = random.SystemRandom()
"""The global generator is the script's, and a draw from it would change the training."""


def be_patient() -> None:
    """Makes this process wait as a worker does."""
    _patient.set()


def stop_waiting() -> None:
    """For a process that is about to end. From now on, an operation that fails raises."""
    _over.set()


def wait_only_while(needed: Callable[[], bool]) -> None:
    """Otherwise this thread tries only briefly."""
    _thread.needed = needed


@contextlib.contextmanager
def briefly() -> Iterator[None]:
    """Around work that will be done again anyway."""
    before, _thread.needed = _thread.needed, lambda: False
    try:
        yield
    finally:
        _thread.needed = before


@contextlib.contextmanager
def once() -> Iterator[None]:
    """Around work that is not worth a second try, or whose caller makes that."""
    before, _thread.once = _thread.once, True
    try:
        yield
    finally:
        _thread.once = before


def waiting_for() -> str | None:
    """The storage that this process has waited for longer than briefly, and why."""
    return next(iter(_waits.copy().values()), None)


def waited_since(moment: float) -> bool:
    """Whether this process has tried an operation again since that reading of `time.monotonic`."""
    return _last_wait >= moment


def _wait(seconds: float) -> None:
    global _last_wait
    _last_wait = time.monotonic()
    _over.wait(seconds)


def is_outage(error: BaseException | None) -> bool:
    return isinstance(error, (ConnectionError, TimeoutError)) or (isinstance(error, OSError) and error.errno in _AWAY)


def is_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in _FULL


def _may_pass(error: BaseException) -> bool:
    return is_outage(error) or is_full(error) or isinstance(error, DeniedError)


def waited_out(operation: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """For an operation on a store or a path that can be made again from its start. Of nested ones, the outermost is."""

    @functools.wraps(operation)
    def retried(store: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if _thread.once:
            return operation(store, *args, **kwargs)
        limit = _Limit(str(getattr(store, "location", store)))
        try:
            while True:
                try:
                    with once():
                        return operation(store, *args, **kwargs)
                except OSError as error:
                    if not _may_pass(error) or limit.is_reached(error):
                        raise
                _wait(_jitter.uniform(0, min(5, 0.1 * 2 ** min(limit.tries - 1, 10))))
        finally:
            _waits.pop(threading.get_ident(), None)

    return retried


class _Limit:
    """Says when one operation gives up, and makes a long wait known."""

    def __init__(self, location: str) -> None:
        self.tries = 0
        self._location, self._started = location, time.monotonic()
        self._answered = 0.0
        """When the last outage was over, so that a denial after one gets its own time."""

    def is_reached(self, error: OSError) -> bool:
        """After each try that has failed."""
        self.tries, seconds = self.tries + 1, time.monotonic() - self._started
        denied = isinstance(error, DeniedError)
        self._answered = self._answered if denied else seconds
        if _over.is_set() or seconds > LONG_SECONDS or seconds - self._answered > DENIED_SECONDS:
            return True
        if not (_patient.is_set() and _thread.needed()):
            return denied or is_full(error) or (seconds > BRIEF_SECONDS and self.tries > 1)
        if seconds > BRIEF_SECONDS and threading.get_ident() not in _waits:
            cause = error.strerror or error
            wait = _waits[threading.get_ident()] = plain(f"{self._location} ({cause})")
            warn(f"waiting for storage at {wait}")
        return False
