"""Whether a traced function runs with TensorFlow's deterministic kernels.

They are off only during the calls that need it. So tf.data keeps its order, and every rank traces the same graphs
whatever it has run before.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import config

from rerail.errors import RerailError
from rerail.frameworks.functions import Traced
from rerail.frameworks.replacement import Replacement
from rerail.session import identity
from rerail.step import inexact_ops

_needs_them_off: weakref.WeakKeyDictionary[Traced, bool] = weakref.WeakKeyDictionary()
_given_up = False


class _Switch:
    """TensorFlow's switch for determinism. It holds for the whole process, so the last thread to leave puts it back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._was_on = False

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._was_on = config.is_op_determinism_enabled()
                config.disable_op_determinism()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._was_on and not self._users:
                    config.enable_op_determinism()


switched_off = _Switch().off


def kernels_for(function: Traced, *, compiled: bool = False) -> contextlib.AbstractContextManager[None]:
    """A scope for a call of `function` or its parts, with the right kernels. With `compiled`, XLA compiles the call."""
    if function not in _needs_them_off:
        _needs_them_off[function] = _decide(function, compiled)
    return switched_off() if _needs_them_off[function] else contextlib.nullcontext()


def around_calls() -> Replacement:
    """Has each `tf.function` that is called from Python run with the right kernels."""
    call = ConcreteFunction._call_flat

    def call_inside(function: Traced, *arguments: object, **named: object) -> object:
        with kernels_for(function) if tf.executing_eagerly() else contextlib.nullcontext():
            return call(function, *arguments, **named)

    return Replacement(ConcreteFunction, "_call_flat", call_inside)


def is_kept() -> bool:
    """Whether this process has used only deterministic kernels so far."""
    return identity.current().settings.deterministic is not False and not _given_up


def _decide(function: Traced, compiled: bool) -> bool:
    """Whether the function needs deterministic kernels switched off. The user is told, or the function refused."""
    global _given_up
    session = identity.current()
    wanted = session.settings.deterministic
    if wanted is False or not session.assignment:  # under plain `python` the choice of kernels is the script's
        return False
    found = inexact_ops.find(function, on_gpu=bool(tf.config.get_visible_devices("GPU")), compiled=compiled)
    if wanted and found and found[0].fails:
        raise RerailError(
            f"{found[0]}, and the run asks for deterministic ops: change the model, or remove `deterministic: true` "
            "from the job or --deterministic from the command, and a recovery may then change the last bits"
        )
    if wanted or not found:
        return False
    if not _given_up:
        _given_up = True
        message = f"{found[0]}, so training goes on without deterministic kernels: a recovery may change the last bits"
        session.announce("LastBits", message, warning=False)
    return True
