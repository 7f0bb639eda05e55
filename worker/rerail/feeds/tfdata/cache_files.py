"""The files of a Dataset's `cache(name)`, which several workers and killed trainers would fight over."""

import glob
import os
import uuid
from collections.abc import Callable

import tensorflow as tf


class CacheFiles:
    """A cache that is not complete yet is written under a name of one reader's, where no lock file gets in the way."""

    def __init__(self, rank: Callable[[], int], session: str) -> None:
        self._rank, self._session = rank, session
        self._own: dict[str, str] = {}
        """By the script's names."""

    def name_for(self, name: str) -> str:
        if name not in self._own:
            if tf.io.gfile.exists(f"{name}.index"):
                return name
            of_rank = f"{name}.rerail-{self._rank()}-"
            of_session = f"{of_rank}{self._session}-"
            for path in set(_files(of_rank)) - set(_files(of_session)):
                os.unlink(path)
            self._own[name] = of_session + uuid.uuid4().hex
        return self._own[name]

    def keep(self) -> None:
        """Gives complete caches the script's names. The index comes last, since it tells that a cache is complete.

        Ranks that do this at once put the same bytes there.
        """
        for name, own in self._own.items():
            if os.path.exists(f"{own}.index") and not os.path.exists(f"{name}.index"):
                for path in (*_files(f"{own}.data-"), f"{own}.index"):
                    os.replace(path, name + path.removeprefix(own))

    def remove(self) -> None:
        for own in self._own.values():
            for path in _files(own):
                os.unlink(path)


def _files(prefix: str) -> list[str]:
    return glob.glob(f"{glob.escape(prefix)}*")
