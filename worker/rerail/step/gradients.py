"""The exchange of gradients within a step."""

import tensorflow as tf

from rerail.errors import RerailError
from rerail.exchange.sums import Sums
from rerail.private import graphs
from rerail.private.adapters.adapter import Gradients
from rerail.private.patches import tapes
from rerail.private.patches.share import Share


class GradientMeans:
    """Turns a rank's gradients into the global batch's: their mean over the ranks, weighted by their rows."""

    def __init__(self, share: Share, sums: Sums) -> None:
        self._share, self._sums = share, sums
        self._made: list[tf.Tensor] = []
        self.left_local = False
        """Whether a tape returned a rank's own gradients, because it was asked inside a nested graph."""
        self.densified = False
        """Whether a sparse gradient was among them, whose rows are then added up."""

    def from_tape(self, gradients: Gradients) -> Gradients:
        """At once, so that whatever the step does with them, such as clipping, sees what it sees in one process."""
        if self._share.can_exchange():
            return self._mean(gradients)
        self.left_local |= bool(gradients)
        return gradients

    def for_optimizer(self, gradients: Gradients) -> Gradients:
        """Those that may hold anything but the tapes' means. A second mean of equal gradients changes nothing."""
        if not tf.distribute.has_strategy():  # one worker, or an optimizer inside another
            return gradients
        if self._share.can_exchange():
            given = [it for it in _dense(gradients) if it is not None]
            return gradients if graphs.follows_from(given, self._made) else self._mean(gradients)
        if self.left_local or not self._made:
            raise RerailError(
                "the step takes its gradients inside tf.cond, a loop, or a tf.function with an input_signature, "
                "where the workers cannot exchange them: call tape.gradient outside it"
            )
        return gradients

    def _mean(self, gradients: Gradients) -> Gradients:
        self.densified |= any(isinstance(it, tf.IndexedSlices) for it in gradients)
        own = [self._share.times(it) for it in _dense(gradients) if it is not None]
        made = list(map(self._share.pooled, own)) if tapes.is_recording() else self._sums.total_gradients(own)
        self._made += made
        means = iter(made)
        return [None if it is None else next(means) for it in gradients]


def _dense(gradients: Gradients) -> Gradients:
    return [None if it is None else tf.convert_to_tensor(it) for it in gradients]
