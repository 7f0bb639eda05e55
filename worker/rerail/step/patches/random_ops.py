"""Making `tf.random` draw from a variable, and not from state inside a kernel, where no checkpoint reaches."""

import functools
import threading
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import gen_candidate_sampling_ops, gen_image_ops, gen_random_ops
from tensorflow.python.ops.control_flow_v2_func_graphs import WhileBodyFuncGraph
from tensorflow.python.ops.parallel_for import control_flow_ops

from rerail.aliases import Nest
from rerail.errors import RerailError
from rerail.feeds.tfdata.stateless import Counters
from rerail.frameworks.replacement import Replacement
from rerail.objects import randomness
from rerail.step.patches import candidates

_STATELESS = {
    "random_uniform": "StatelessRandomUniform",
    "random_standard_normal": "StatelessRandomNormal",
    "truncated_normal": "StatelessTruncatedNormal",
}
_MIXER = 1_000_003
_copies: dict[bytes, tuple[str | None, Counters]] = {}
"""By the name of each graph that has been called: that of its stateless copy if it draws, and the copy's counters."""


def replacements(seeds: keras.random.SeedGenerator) -> Iterator[Replacement]:
    """The patches that draw from `seeds`, for a step that is being traced or, if none is, that is run eagerly."""
    seed, call_function = _Seeds(seeds), context.Context.call_function

    def floats(op: str) -> Callable[..., tf.Tensor]:
        return lambda shape, dtype: getattr(tf.raw_ops, op)(shape=shape, seed=seed(), dtype=dtype)

    def integers(shape: tf.Tensor, minval: tf.Tensor, maxval: tf.Tensor) -> tf.Tensor:
        return tf.random.stateless_uniform(shape, seed(), minval, maxval, dtype=minval.dtype)

    def categories(logits: tf.Tensor, num_samples: int, output_dtype: tf.DType | None = None) -> tf.Tensor:
        return tf.random.stateless_categorical(logits, num_samples, seed(), dtype=output_dtype or tf.int64)

    def shuffled(value: tf.Tensor) -> tf.Tensor:
        """Shuffles by sorting random keys, since XLA has no stateless shuffle."""
        return tf.gather(value, tf.argsort(tf.random.stateless_uniform(tf.shape(value)[:1], seed()), stable=True))

    def gammas(shape: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.StatelessRandomGammaV2(shape=_for_each(shape, alpha), seed=seed(), alpha=alpha)

    def counts(shape: tf.Tensor, rate: tf.Tensor, dtype: tf.DType = tf.int64) -> tf.Tensor:
        return tf.raw_ops.StatelessRandomPoisson(shape=_for_each(shape, rate), seed=seed(), lam=rate, dtype=dtype)

    def box(image_size: tf.Tensor, bounding_boxes: tf.Tensor, **options: object) -> Nest:
        stateless = gen_image_ops.stateless_sample_distorted_bounding_box
        found: Nest = stateless(image_size, bounding_boxes, seed=seed(), **options)
        return found

    def call_graph(eager: context.Context, name: bytes, *inputs: object, **named: object) -> Nest:
        """For a graph that eager code calls, which may have been traced without these patches."""
        copy, counters = _copy_of(name)
        if copy:
            with tf.device("CPU:0"):
                counters.set(tf.constant(randomness.derive(seed().numpy().tolist()) << 31, tf.int64))
        results: Nest = call_function(eager, copy.encode() if copy else name, *inputs, **named)
        return results

    yield _in_step("call_function", call_graph, context.Context)
    for name, op in _STATELESS.items():
        yield _in_step(name, floats(op))
    yield _in_step("random_uniform_int", integers)
    yield _in_step("multinomial", categories)
    yield _in_step("random_shuffle", shuffled)
    yield _in_step("random_gamma", gammas)
    yield _in_step("random_poisson_v2", counts)
    yield _in_step("sample_distorted_bounding_box_v2", box, gen_image_ops)
    for name in candidates.SAMPLERS:
        sampled = functools.partial(candidates.sampled, getattr(gen_candidate_sampling_ops, name), seed)
        yield _in_step(name, sampled, gen_candidate_sampling_ops)
    yield _in_step("pfor", functools.partial(seed.vectorized, control_flow_ops.pfor), control_flow_ops)


def _copy_of(name: bytes) -> tuple[str | None, Counters]:
    if name not in _copies:
        with tf.device("CPU:0"):
            for gone in [known for known in _copies if not context.context().has_function(known)]:
                _copies.pop(gone)[1].close()
        counters = Counters()
        _copies[name] = counters.copy_of(name), counters
    return _copies[name]


class _Seeds:
    """Gives a seed for each draw, in int32, since XLA takes no other.

    All iterations of a vectorized loop read the same value from the generator, and cannot write it. So a seed there is
    made from the iteration's index and the draw's number, and the generator moves on after the loop.
    """

    def __init__(self, generator: keras.random.SeedGenerator) -> None:
        self._generator, self._vectorized_draws = generator, 0
        self._iterations: list[tf.Tensor] = []
        """The indices of the vectorized loops whose bodies are being traced."""

    def __call__(self) -> tf.Tensor:
        if not self._iterations or tf.executing_eagerly():
            return tf.cast(self._generator.next(), tf.int32)
        self._vectorized_draws += 1
        if _is_in_loop(self._iterations[0].graph):  # whose iterations would all get one seed
            raise RerailError("a step draws from tf.random in a loop inside tf.vectorized_map: use tf.map_fn for that")
        seed = tf.cast(self._generator.state.value.read_value(), tf.int32)
        for number in (*self._iterations, self._vectorized_draws):
            seed = seed * [_MIXER, 1] + tf.convert_to_tensor(number + 1) * [1, 0]
        return seed

    def vectorized(
        self, pfor: Callable[..., Nest], loop_fn: Callable[[tf.Tensor], Nest], *positional: object, **named: object
    ) -> Nest:
        """Calls `pfor`, which is behind `tf.vectorized_map`."""

        def body(index: tf.Tensor) -> Nest:
            self._iterations.append(index)
            try:
                return loop_fn(index)
            finally:
                self._iterations.pop()

        before = self._vectorized_draws
        results = pfor(body, *positional, **named)
        if self._vectorized_draws > before and not self._iterations:
            self._generator.next()
        return results


def _is_in_loop(outermost: tf.Graph) -> bool:
    """Whether the body of a `tf.while_loop` is being traced, somewhere inside that graph."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not outermost and not isinstance(graph, WhileBodyFuncGraph):
        graph = graph.outer_graph
    return graph is not outermost


def _for_each(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    return tf.concat([tf.cast(shape, tf.int32), tf.shape(parameter)], 0)


def _in_step(name: str, stateless: Callable[..., Nest], module: object = gen_random_ops) -> Replacement:
    stateful, traced, thread = getattr(module, name), not tf.executing_eagerly(), threading.get_ident()

    def draw(*arguments: object, **named: object) -> object:
        # Another thread reads the input. An eager op in a trace runs once, as for a new variable, and not in each step.
        if threading.get_ident() != thread or (traced and tf.executing_eagerly()):
            return stateful(*arguments, **named)
        return stateless(*arguments, **{k: v for k, v in named.items() if k not in ("seed", "seed2", "name")})

    return Replacement(module, name, draw)
