"""A Dataset that the script reads itself, or through `predict`, and not through a feed."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python.data.util import random_seed as data_seeds

from rerail.errors import RerailError
from rerail.feeds.tfdata import pipelines, unseeded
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

    def replacements(self) -> Iterator[Replacement]:
        iterate, usual_seed = tf.data.Dataset.__iter__, data_seeds.get_seed

        @functools.wraps(iterate)
        def checked(dataset: tf.data.Dataset) -> tf.data.Iterator:
            return iterate(self._to_read(dataset) if tf.executing_eagerly() else dataset)

        def get_seed(seed: object) -> tuple[tf.Tensor, tf.Tensor]:
            """A shuffle that a hook makes without a seed would take the next of this process's."""
            if seed is None and tf.executing_eagerly() and (moment := self._moment()) is not None:
                seed = self._key(moment)
            first, second = usual_seed(seed)
            return first, unseeded.draw_inner_seed() if seed is None and unseeded.is_in_pipeline() else second

        yield Replacement(tf.data.Dataset, "__iter__", checked)
        yield Replacement(data_seeds, "get_seed", get_seed)

    def _to_read(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        moment, draws_alike = self._moment(), unseeded.draw_alike(dataset)
        is_needed = draws_alike or (moment is not None and pipelines.reshuffles(dataset))
        if not (is_needed or pipelines.unsteady_caches(dataset)):
            return dataset
        if "rerail_reseeded" not in vars(dataset):
            try:
                files = self._files() if draws_alike else None
                vars(dataset)["rerail_reseeded"] = Reseeded(dataset, unroll_repeats=False, files=files)
            except (RerailError, tf.errors.OpError) as error:
                if not is_needed:  # a feed cannot copy it either, so all who read its cache read the original
                    return dataset
                raise RerailError(f"the order of a Dataset that the script reads cannot be repeated: {error}") from None
        copy: Reseeded = vars(dataset)["rerail_reseeded"]
        if moment is not None:
            return copy.for_pass(self._key(moment))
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
