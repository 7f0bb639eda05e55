"""Random names, and random generators that are made with no seed."""

import collections
import hashlib
import random
import sys
import uuid
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from rerail.frameworks.replacement import Replacement
from rerail.objects import randomness
from rerail.outside.dealings import Dealings
from rerail.outside.patches import wrapping
from rerail.session import call_site


class _Seeds:
    """Each follows from the run's seed, from where the script is, and from the state of Python's global generator,
    which is seeded for each batch of an input."""

    def __init__(self, dealings: Dealings, of_the_run: Callable[[], object]) -> None:
        self._dealings, self._of_the_run = dealings, of_the_run
        self._moments: dict[bool, tuple[object, collections.Counter[object]]] = {}
        """With its counts, for the code that is followed and for the rest, such as a thread, which may take turns."""

    def next(self, bits: int, frame: FrameType) -> int:
        dealings = self._dealings
        place = (dealings.files.place, dealings.hook) if (is_followed := dealings.scope.is_followed) else None
        moment = place, randomness.reseedings()
        if is_followed not in self._moments or self._moments[is_followed][0] != moment:
            self._moments[is_followed] = moment, collections.Counter()
        counts = self._moments[is_followed][1]
        counts[caller := (frame.f_code.co_qualname, hash(random.getstate()[1]))] += 1
        digest = hashlib.sha512(repr((self._of_the_run(), place, caller, counts[caller])).encode()).digest()
        return int.from_bytes(digest) % (1 << bits)


def replacements(dealings: Dealings, of_the_run: Callable[[], object]) -> Iterator[Replacement]:
    seeds = _Seeds(dealings, of_the_run)

    def name(usual: Callable[..., uuid.UUID], *given: object, **named: object) -> uuid.UUID:
        site = dealings.site("uuid") if call_site.author(sys._getframe(1)) == "script" else None
        return uuid.UUID(dealings.ask(site, lambda: usual(*given, **named).hex)) if site else usual(*given, **named)

    def entropy(usual: Callable[[int], int], bits: int) -> int:
        frame = sys._getframe(1)
        return usual(bits) if call_site.author(frame) in ("rerail", "keeper") else seeds.next(bits, frame)

    def seed(
        usual: Callable[..., None], generator: random.Random, a: object = None, *more: object, **named: object
    ) -> None:
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__") == "random" or call_site.author(frame) == "patch":
            frame = frame.f_back
        is_unseeded = a is None and call_site.author(frame) == "script"
        usual(generator, seeds.next(128, frame) if is_unseeded else a, *more, **named)

    for function in ("uuid1", "uuid4"):
        yield from wrapping.function(uuid, function, name)
    yield from wrapping.function(np.random.bit_generator, "randbits", entropy)
    yield (seeding := wrapping.method(random.Random, "seed", seed))
    yield Replacement(random, "seed", seeding.value.__get__(random.random.__self__))  # type: ignore[attr-defined]
