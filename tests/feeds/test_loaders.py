"""The other things that Keras's `fit` takes: Grain, a torch DataLoader, lists and sparse tensors."""

import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf

from rerail.errors import RerailError
from tests.feeds.interrupted import Hook, X, Y, calm_and_resumed, keras_fit, linear, run
from tests.launching import long

PAIRS = list(zip(X, Y, strict=True))


def grain():
    return importlib.import_module("grain.python")


def torch():
    return pytest.importorskip("torch", reason="`make test-torch` installs torch")


def jittered(pair, generator=np.random):
    return pair[0] + np.float32(generator.normal()), pair[1]


def grain_by_index():
    return grain().MapDataset.source(PAIRS).shuffle(1).random_map(jittered, seed=2).batch(4)


def grain_filtered():
    return grain().MapDataset.source(PAIRS + PAIRS).to_iter_dataset().filter(lambda pair: pair[1] > 0).batch(4)


def grain_loader():
    sampler = grain().IndexSampler(len(PAIRS), grain().NoSharding(), shuffle=True, num_epochs=1, seed=3)
    return grain().DataLoader(data_source=PAIRS, sampler=sampler, operations=[grain().Batch(4)])


def grain_that_draws_from_numpy():
    return grain().MapDataset.source(PAIRS).map(jittered).batch(4)


def grain_with_a_generator_of_the_scripts():
    generator = np.random.default_rng(0)
    return grain().MapDataset.source(PAIRS).map(lambda pair: jittered(pair, generator)).batch(4)


def torch_loader(**options):
    rows = torch().utils.data.TensorDataset(torch().from_numpy(X), torch().from_numpy(Y))
    return torch().utils.data.DataLoader(rows, batch_size=4, **options)


def torch_with_a_generator():
    return torch_loader(shuffle=True, generator=torch().Generator().manual_seed(1))


def torch_that_draws_in_workers():
    class Noisy(torch().utils.data.Dataset):
        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            return torch().from_numpy(X[index]) + torch().randn(3), jittered(PAIRS[index])[0].sum()

    return torch().utils.data.DataLoader(Noisy(), batch_size=4, shuffle=True, num_workers=1, persistent_workers=True)


def torch_without_a_length():
    class Stream(torch().utils.data.IterableDataset):
        def __iter__(self):
            return iter(PAIRS)

    return torch().utils.data.DataLoader(Stream(), batch_size=4)


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(
    "make", [grain_by_index, grain_filtered, grain_loader, long(torch_loader), long(torch_without_a_length)]
)
def test_a_loader_trains_as_under_keras(restart, tmp_path, make):
    def script(fit):
        return fit(linear(), make(), epochs=2, shuffle=False, validation_data=make())[0]

    expected = {name: pytest.approx(values, rel=1e-5) for name, values in script(keras_fit).items()}
    assert run(restart, tmp_path, script) == expected


@pytest.mark.parametrize(
    "make",
    [
        grain_by_index,
        grain_filtered,
        grain_loader,
        grain_that_draws_from_numpy,
        grain_with_a_generator_of_the_scripts,
        long(torch_with_a_generator),
        long(torch_that_draws_in_workers),
        long(torch_without_a_length),
    ],
)
def test_a_loader_resumes_exactly(restart, tmp_path, capsys, make):
    calm, resumed = calm_and_resumed(restart, tmp_path, lambda fit: fit(linear(), make(), epochs=4))
    assert resumed == calm
    said = capsys.readouterr().err
    assert "warning" not in said
    assert ("read the input again" in said) == make.__name__.startswith(("torch", "grain_with"))


def test_an_endless_grain_dataset_resumes_without_being_read_again(restart, tmp_path):
    read = []

    def script(fit):
        read.clear()
        data = grain().MapDataset.range(24).repeat().map_with_index(lambda at, row: read.append(at) or PAIRS[row])
        quiet = grain().ReadOptions(num_threads=0, prefetch_buffer_size=0)
        return fit(linear(), data.batch(4).to_iter_dataset(quiet), epochs=4, steps_per_epoch=5)

    calm, resumed = calm_and_resumed(restart, tmp_path, script)
    assert resumed == calm
    assert not set(read) & set(range(4, 40))


@pytest.mark.long
def test_what_a_callback_sets_in_a_torch_dataset_resumes(restart, tmp_path):
    def script(fit):
        class Lessons(torch().utils.data.Dataset):
            def __init__(self):
                self.level = 1

            def __len__(self):
                return len(X)

            def __getitem__(self, index):
                return X[index], Y[index] * self.level

        data = Lessons()
        promote = Hook(on_epoch_end=lambda *_: setattr(data, "level", data.level + 1))
        return fit(linear(), torch().utils.data.DataLoader(data, 4, shuffle=True), epochs=4, callbacks=[promote])

    calm, resumed = calm_and_resumed(restart, tmp_path, script)
    assert resumed == calm


@pytest.mark.long
def test_a_callback_may_name_the_class_of_torch_tensors(restart, tmp_path):
    def script(fit):
        tensor = torch().Tensor
        check = Hook(on_epoch_end=lambda _, logs: isinstance(logs["loss"], tensor))
        return fit(linear(), torch_loader(), epochs=3, callbacks=[check])

    calm, resumed = calm_and_resumed(restart, tmp_path, script)
    assert resumed == calm


def two_inputs():
    inputs = [keras.Input((2,)), keras.Input((1,))]
    model = keras.Model(inputs, linear()(keras.layers.concatenate(inputs)))
    model.compile(keras.optimizers.SGD(0.01), "mse")
    return model


@pytest.mark.parametrize("kind", ["lists", "a list of inputs", "sparse"])
def test_lists_and_sparse_tensors_train_as_their_arrays_do(restart, tmp_path, kind):
    x = np.where(X > 0, X, 0)
    model, given, arrays = {
        "lists": (linear, x.tolist(), x),
        "a list of inputs": (two_inputs, [x[:, :2], x[:, 2:].tolist()], [x[:, :2], x[:, 2:]]),
        "sparse": (linear, tf.sparse.from_dense(x), x),
    }[kind]

    def losses(folder, *data):
        return run(restart, tmp_path / folder, lambda fit: fit(model(), *data, batch_size=5, epochs=2))[0]["loss"]

    assert losses("given", given, Y.tolist()) == pytest.approx(losses("arrays", arrays, Y), rel=1e-5)


def test_lists_of_unequal_rows_are_refused(restart, tmp_path):
    with pytest.raises(RerailError, match="rows differ in length"):
        run(restart, tmp_path, lambda fit: fit(linear(), [[1.0, 2.0, 3.0], [1.0]], [1.0, 2.0]))
