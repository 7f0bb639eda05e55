"""The global random generators of the script's own code, between its stages."""

import random
from typing import Self

from rerail.feeds import randomness
from rerail.private import adapters, variables
from rerail.state import values
from rerail.state.snapshot import RankRecord


class ScriptRandom:
    """Around a stage. A script that has skipped work has skipped its draws, which the next model's weights follow."""

    def __init__(self) -> None:
        self.at_call = values.encode([randomness.capture(), [it and it.getstate() for it in _others()]], {})
        self._recorded = False

    def take_from(self, record: RankRecord) -> None:
        """The script will go on with the generators that it had when it first made this call."""
        if record.script_random:
            self.at_call, self._recorded = record.script_random, True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._recorded:
            usual, others = values.decode(self.at_call, {})
            randomness.restore(usual)
            for generator, state in zip(_others(), others, strict=False):
                if generator and state:
                    generator.setstate(state)


def _others() -> list[random.Random | None]:
    return [variables.op_seeds(), *(it.initializer_seeds() for it in adapters.loaded())]
