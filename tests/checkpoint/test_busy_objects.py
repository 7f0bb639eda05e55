"""An input's threads may add to an object or a dict while rerail looks at it."""

import contextlib
import sys
import types

import keras
import pytest

from rerail.objects.attributes import Attributes
from rerail.objects.names import Names
from rerail.state.callback_state import CallbackStates


@contextlib.contextmanager
def growing(holder):
    """Adds an item or an attribute at each call inside, where Python could switch to a thread that does.

    They are removed again every so often, or each look would take longer than the last.
    """
    put, remove = (dict.__setitem__, dict.pop) if isinstance(holder, dict) else (setattr, delattr)
    added, before = [], sys.getprofile()

    def change(*_):
        if len(added) == 22:
            while added:
                remove(holder, added.pop())
        else:
            added.append(f"added_{len(added)}")
            put(holder, added[-1], 0)

    sys.setprofile(change)
    try:
        yield
    finally:
        sys.setprofile(before)


@pytest.mark.parametrize("grows", ["object", "class"])
def test_the_variables_that_an_object_names_are_found_while_it_grows(grows):
    rate = 0.5

    class Reader:
        def read(self):
            return rate

    reader = Reader()
    with growing(reader if grows == "object" else Reader):
        names = Names([reader])
    assert list(names.values().values()) == [rate]


class Reader:
    def __init__(self):
        self.count, self.cache = 0, {"first": 0}


HOLDERS = {"object": lambda reader: reader, "class": type, "dict": lambda reader: reader.cache}


@pytest.mark.parametrize("grows", HOLDERS)
def test_a_callback_that_holds_a_growing_object_is_saved(grows):
    def watch():
        (callback := keras.callbacks.Callback()).readers = [type("Own", (Reader,), {})()]
        (states := CallbackStates()).watch("Callback/0", callback)
        states.begin([], [], [])
        return states, callback.readers[0]

    (states, reader), (later, restored) = watch(), watch()
    reader.count, reader.cache["first"] = 3, 4
    with growing(HOLDERS[grows](reader)):
        states.note_opened()
        states.checksums()
        saved = states.capture(arrays := {})
    later.restore(saved, arrays, is_last=True)
    assert (restored.count, restored.cache["first"]) == (3, 4)


@pytest.mark.parametrize("grows", HOLDERS)
def test_an_input_is_watched_while_an_object_that_it_names_grows(grows):
    reader, rate = type("Own", (Reader,), {})(), 0.5
    cache = reader.cache
    attributes = Attributes(types.SimpleNamespace(read=lambda: (rate, reader, cache)))
    calm = attributes.stamp_of_named()
    with growing(HOLDERS[grows](reader)):
        assert not attributes.follow_the_training()
        assert len(attributes.stamp_of_named()) == len(calm)
