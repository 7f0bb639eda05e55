"""A TensorFlow or a Keras that is newer than any that rerail was tested with."""

import re
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from rerail.errors import RerailError
from rerail.exchange.ballot import Ballot
from rerail.exchange.group import Group
from rerail.exchange.peer_loss import PeerLost
from rerail.feeds.arrays import Arrays
from rerail.feeds.feed import Feed
from rerail.feeds.reader import Reader
from rerail.frameworks import adapters, variables
from rerail.frameworks.adapters.adapter import Adapter
from rerail.frameworks.interfaces import Log, Model
from rerail.loop.run import Run
from rerail.objects import randomness
from rerail.step.step import ModelStep, new_seeds
from rerail.step.traced import TracedStep

NEWEST_TENSORFLOW = "2.22"
_passed: set[str] = set()


def check(run: Run, model: Model) -> None:
    """On such a version, rerail must first train a small model as plain Keras does. Every rank must call this."""
    adapter = adapters.of(model)
    newer = list(_newer(adapter))
    if run.group.alone:  # the others have passed it, and will not make it again after this newcomer has joined
        _passed.add(adapter.name)
    if not newer or adapter.name in _passed:
        return
    subject, mend = f"rerail was not tested with {' or '.join(newer)}", "upgrade rerail, or install that version"
    try:
        with randomness.preserved(), variables.op_seeds_preserved():
            right = _trains_as_keras(adapter, run.group)
    except PeerLost:
        raise
    except Exception as error:
        raise RerailError(f"{subject}, and its self-test raised {error!r:.300}: {mend}") from error
    if not all(run.group.gather(right)):
        raise RerailError(f"{subject}, and its self-test did not give plain Keras's result: {mend}")
    _passed.add(adapter.name)
    run.session.announce("Untested", f"{subject}; its self-test has passed, and `rerail drill` can test your script")


def _newer(adapter: Adapter) -> Iterator[str]:
    pairs = ("tensorflow", tf.__version__, NEWEST_TENSORFLOW), (adapter.name, adapter.version, adapter.newest_tested)
    for name, version, tested in pairs:
        found, known = ([int(part) for part in re.findall("[0-9]+", each)[:2]] for each in (version, tested))
        if found > known:
            yield f"{name} {version} (only up to {tested})"


def _trains_as_keras(adapter: Adapter, group: Group) -> bool:
    """A masked and weighted loss and a metric, on rows that divide unevenly."""
    keras, random = adapter.keras, np.random.default_rng(0)
    count = 2 * group.slices + 1
    tokens = np.tril(random.integers(1, 4, (count, 3), "int32"))
    data = tokens, random.integers(2, size=(count, 3, 1)).astype("float32"), random.random((count, 3), "float32")

    def made() -> Model:
        # With names, and no draw of a seed, so that the script's later layers are as they would have been.
        start = keras.initializers.RandomNormal(stddev=1, seed=1)
        layers = [
            keras.Input((3,), dtype="int32", name="tokens"),
            keras.layers.Embedding(4, 2, start, mask_zero=True, name="embedding"),
            keras.layers.Dense(1, kernel_initializer=start, name="dense"),
        ]
        model: Model = keras.Sequential(layers, name="self_test")
        model.compile(keras.optimizers.SGD(0.5, momentum=0.5), "mse", weighted_metrics=["mae"])
        return model

    plain, shared = made(), made()
    wanted = plain.train_on_batch(*data, return_dict=True)
    source = Arrays(data, Reader(group, 0, gather=group.gather), batch_size=count, shuffle=False)
    feed = Feed(source, name="self-test's data", steps=None)
    logs = TracedStep(ModelStep(shared, "train_step", new_seeds(0)), group, feed)(feed.example(), Ballot()).logs
    pairs: list[tuple[Log, Log]] = [*zip(plain.get_weights(), shared.get_weights(), strict=True)]
    pairs += [(wanted[name], logs[name]) for name in wanted]
    return all(np.allclose(first, second, rtol=1e-3, atol=1e-5) for first, second in pairs)
