"""Taking over the moment at which a step hands its gradients to an optimizer."""

from collections.abc import Callable, Iterable, Iterator

import keras
import tensorflow as tf
from keras.src.optimizers.base_optimizer import BaseOptimizer

from rerail.private.patches.replacement import Replacement

Gradients = list[tf.Tensor | None]
Apply = Callable[[Gradients], object]
Intercept = Callable[[keras.Optimizer, Gradients, Apply], object]


def replacements(intercept: Intercept) -> Iterator[Replacement]:
    """Each `optimizer.apply` calls `intercept` instead, with a function that applies gradients as it would have.

    That is before any clipping, accumulation or loss scaling.
    """

    def intercepted(apply: Callable[..., object]) -> Callable[..., object]:
        def hand_over(
            optimizer: keras.Optimizer, grads: Iterable[tf.Tensor | None], trainable_variables: object = None
        ) -> object:
            return intercept(optimizer, list(grads), lambda means: apply(optimizer, means, trainable_variables))

        return hand_over

    classes = [BaseOptimizer]
    for each in classes:
        classes.extend(it for it in each.__subclasses__() if it not in classes)
        if "apply" in vars(each):
            yield Replacement(each, "apply", intercepted(each.apply))
