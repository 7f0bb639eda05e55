"""What stands for an object that was not saved stops any script that uses it, and nothing of rerail's."""

import types

import keras
import numpy as np
import pytest

from rerail.errors import RerailError
from rerail.objects import digests
from rerail.objects.lost import Lost
from tests.checkpoint.test_reach import watch

USES = [
    *("lost == 1", "None != lost", "lost in [1]", "lost in {1}", "lost <= 1", "lost >= 1", "lost < 1", "not lost"),
    *("repr(lost)", "str([lost])", "f'{lost}'", "lost - 1", "2 * lost", "1 / lost", "-lost", "abs(lost)"),
    *("round(lost)", "range(lost)", "np.asarray(lost)", "np.ones(2) * lost", "lost.rate", "lost.rate = 1"),
    *("del lost.rate", "del lost[0]", "lost()", "with lost: pass"),
]


class Hook(keras.callbacks.Callback):
    pass


@pytest.mark.parametrize("use", USES)
def test_any_use_stops_the_run(use):
    with pytest.raises(RerailError, match="the reason"):
        exec(use, {"lost": Lost("the reason"), "np": np})


def test_a_checkpoint_and_a_resume_leave_it_alone():
    states = watch(first := Hook())
    lost = Lost("the reason")
    first.alone, first.among, first.inside = lost, {"kept": 1, "gone": lost}, types.SimpleNamespace(gone=lost)
    assert states.checksums() == states.checksums()
    saved = states.capture(arrays := {})
    watch(second := Hook()).restore(saved, arrays, is_last=True)
    assert (type(second.alone), second.among["kept"], type(second.among["gone"])) == (Lost, 1, Lost)


def test_a_long_list_that_holds_it_has_a_checksum():
    names = [*map(str, range(2000)), Lost("the reason")]
    assert digests.quick(names) != digests.quick(["other", *names[1:]])
