"""A Dataset that the script reads itself, or through `predict`, and not through a feed."""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.data.util import random_seed as data_seeds
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

from rerail.errors import RerailError
from rerail.feeds.tfdata import pipelines, random_variables, unseeded
from rerail.feeds.tfdata.cache_files import CacheFiles
from rerail.feeds.tfdata.reseeded import Reseeded
from rerail.frameworks.replacement import Replacement
from rerail.objects import randomness
from rerail.session import call_site


class OwnReads:
    """A resumed run does not repeat the reads of earlier hooks. So a hook reads a copy whose order follows from where
    the run stands, and the original counts only the reads between stages, which every process makes."""

    def __init__(self, moment: Callable[[], object], files: Callable[[], CacheFiles]) -> None:
        """`moment` tells one call of the hooks from all others, and gives None outside of them."""
        self._moment, self._files = moment, files
        self._passes = itertools.count()
        self._last_moment: object = None
        self._counts = collections.Counter[object]()
        self._datasets = weakref.WeakValueDictionary[int, tf.data.Dataset]()
        """By the `id` of the tensor that a `tf.function` is given for each."""

    def replacements(self) -> Iterator[Replacement]:
        iterate, usual_seed = tf.data.Dataset.__iter__, data_seeds.get_seed
        initialize, call = tf.data.Dataset.__init__, ConcreteFunction._call_flat

        @functools.wraps(iterate)
        def checked(dataset: tf.data.Dataset) -> tf.data.Iterator:
            return iterate(self._to_read(dataset) if tf.executing_eagerly() else dataset)

        def in_hooks(name: str) -> Replacement:
            usual = getattr(tf.data.Dataset, name)

            @functools.wraps(usual)
            def read(dataset: tf.data.Dataset, *arguments: object, **named: object) -> object:
                return usual(self._to_read(dataset) if self._is_in_hook() else dataset, *arguments, **named)

            return Replacement(tf.data.Dataset, name, read)

        def note(dataset: tf.data.Dataset, variant_tensor: tf.Tensor) -> None:
            initialize(dataset, variant_tensor)
            self._datasets.setdefault(id(variant_tensor), dataset)

        def call_flat(
            function: ConcreteFunction, tensor_inputs: Sequence[tf.Tensor], captured_inputs: Sequence[tf.Tensor]
        ) -> object:
            given = tensor_inputs, captured_inputs
            return call(function, *(map(self._inputs_to_read, given) if self._is_in_hook() else given))

        def get_seed(seed: object) -> tuple[tf.Tensor, tf.Tensor]:
            """A shuffle that a hook makes without a seed would take the next of this process's."""
            if seed is None and tf.executing_eagerly() and (moment := self._moment()) is not None:
                seed = self._key(moment)
            first, second = usual_seed(seed)
            return first, unseeded.draw_inner_seed() if seed is None and unseeded.is_in_pipeline() else second

        yield Replacement(tf.data.Dataset, "__iter__", checked)
        yield from map(in_hooks, ("reduce", "get_single_element"))
        yield Replacement(tf.data.Dataset, "__init__", note)
        yield Replacement(ConcreteFunction, "_call_flat", call_flat)
        yield Replacement(data_seeds, "get_seed", get_seed)

    def _is_in_hook(self) -> bool:
        return tf.executing_eagerly() and self._moment() is not None

    def _inputs_to_read(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        found = [(tensor, self._datasets.get(id(tensor))) for tensor in inputs]
        return [tensor if dataset is None else self._to_read(dataset)._variant_tensor for tensor, dataset in found]

    def _to_read(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        moment, draws_alike = self._moment(), unseeded.draw_alike(dataset)
        seeds = [] if moment is None else random_variables.uncached(dataset)
        is_needed = draws_alike or bool(seeds) or (moment is not None and pipelines.reshuffles(dataset))
        if not (is_needed or pipelines.unsteady_caches(dataset)):
            return dataset
        kept_as = "rerail_reseeded_apart" if seeds else "rerail_reseeded"
        if kept_as not in vars(dataset):
            try:
                files = self._files() if draws_alike else None
                vars(dataset)[kept_as] = Reseeded(dataset, unroll_repeats=False, files=files)
            except (RerailError, tf.errors.OpError) as error:
                if not is_needed:  # a feed cannot copy it either, so all who read its cache read the original
                    return dataset
                raise RerailError(f"the order of a Dataset that the script reads cannot be repeated: {error}") from None
        copy: Reseeded = vars(dataset)[kept_as]
        if moment is not None:
            random_variables.set_stand_ins(copy.stand_ins, seeds, key := self._key(moment))
            return copy.for_pass(key)
        return copy.for_pass(None if copy.has_original_shuffles and not draws_alike else next(self._passes))

    def _key(self, moment: object) -> int:
        """Each line counts for itself, since some run on one rank alone."""
        if moment != self._last_moment:
            self._last_moment = moment
            self._counts.clear()
        own = [
            (code, line) for code, line in call_site.stack() if call_site.author_of_file(code.co_filename) == "script"
        ]
        caller = tuple((code.co_qualname, line - code.co_firstlineno) for code, line in own)
        self._counts[caller] += 1
        return randomness.derive(moment, caller, self._counts[caller])
