"""The time, for the script's own code. Its libraries keep the real clock."""

import ctypes
import datetime
import gc
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from rerail.frameworks.replacement import Replacement
from rerail.outside.dealings import Dealings
from rerail.outside.patches import wrapping
from rerail.session import call_site

FromSeconds = Callable[..., object]
"""It is given the time, the usual function, and that one's arguments."""

_LOCAL_TIME = time.localtime
# A counter means nothing on another machine or after a restart, so the script's follow the time of day.
_READINGS: dict[str, tuple[int, FromSeconds]] = {
    **dict.fromkeys(["time", "monotonic", "perf_counter"], (0, lambda now, _: now)),
    **dict.fromkeys(["time_ns", "monotonic_ns", "perf_counter_ns"], (0, lambda now, _: int(now * 1e9))),
    **dict.fromkeys(["localtime", "gmtime", "ctime"], (0, lambda now, usual: usual(now))),
    "asctime": (0, lambda now, usual: usual(_LOCAL_TIME(now))),
    "strftime": (1, lambda now, usual, form: usual(form, _LOCAL_TIME(now))),
}
"""For each function, with how many arguments it reads the clock."""


def replacements(dealings: Dealings) -> Iterator[Replacement]:
    def reading(count: int, convert: FromSeconds) -> wrapping.Wrapper:
        def read(usual: Callable[..., object], *given: object) -> object:
            if len(given) != count or call_site.author(sys._getframe(1)) != "script":
                return usual(*given)
            return convert(dealings.now(dealings.site("clock")), usual, *given)

        return read

    for name, (count, convert) in _READINGS.items():
        yield from wrapping.function(time, name, reading(count, convert))


def patch_dates(dealings: Dealings) -> None:
    """`today` calls `time.time` by itself. Python lets nobody set an attribute of these classes, but has a dict."""
    (attributes,) = gc.get_referents(vars(datetime.datetime))

    def patch(name: str, convert: Callable[..., datetime.datetime]) -> None:
        usual = attributes[name]

        def read(kind: type, *given: Any, **named: Any) -> Any:
            if call_site.author(sys._getframe(1)) != "script":
                return usual.__get__(None, kind)(*given, **named)
            return convert(kind, dealings.now(dealings.site("clock")), *given, **named)

        attributes[name] = classmethod(read)

    patch("now", lambda kind, now, tz=None: kind.fromtimestamp(now, tz))
    patch("utcnow", lambda kind, now: kind.fromtimestamp(now, datetime.UTC).replace(tzinfo=None))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))
