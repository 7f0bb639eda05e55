"""Noticing that the script asks for its rank, and that it starts programs."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from types import FrameType

import tensorflow as tf
from tensorflow.python.distribute.distribute_lib import ReplicaContextBase

from rerail.frameworks.replacement import Replacement
from rerail.outside.course import Course
from rerail.outside.dealings import Dealings
from rerail.outside.patches import wrapping
from rerail.session import call_site
from rerail.session.identity import Session

_RESOLVERS = (
    tf.distribute.cluster_resolver.TFConfigClusterResolver,
    tf.distribute.cluster_resolver.SimpleClusterResolver,
)
_STARTED = (
    "the script starts another program, which each worker does, and again after a recovery: "
    "if it must run once, put it into `with rerail.rank_zero_first():` and let it skip what is done"
)


def _caller() -> FrameType:
    """Whose call a patch is handling, also if that has come through Python's library."""
    return call_site.caller(sys._getframe(1), past=("python", "patch"))


def replacements(course: Course, dealings: Dealings, session: Session) -> Iterator[Replacement]:
    listing: list[object] = [None]

    def place_of(frame: FrameType) -> object:
        return id(frame), frame.f_lineno

    def list_variables(usual: Callable[..., object], environment: object) -> object:
        listing[0] = place_of(_caller())
        return usual(environment)

    def read_variable(usual: Callable[..., object], environment: object, name: str) -> object:
        if name == "TF_CONFIG":
            frame = _caller()
            if call_site.author(frame) == "script" and place_of(frame) != listing[0]:
                course.note_rank_asked()
        return usual(environment, name)

    def watched(usual: property) -> property:
        def read(owner: object) -> object:
            if call_site.author(sys._getframe(1)) == "script":
                course.note_rank_asked()
            return usual.__get__(owner)

        return property(read, usual.fset)

    def start(usual: Callable[..., object], *given: object, **named: object) -> object:
        is_the_scripts = call_site.author(_caller()) == "script"
        if is_the_scripts and dealings.is_led and session.workers > 1 and not dealings.scope.alone:
            session.announce("StartsPrograms", _STARTED, warning=False)
        return usual(*given, **named)

    yield wrapping.method(type(os.environ), "__iter__", list_variables)
    yield wrapping.method(type(os.environ), "__getitem__", read_variable)
    names = dict.fromkeys(_RESOLVERS, "task_id") | {ReplicaContextBase: "replica_id_in_sync_group"}
    for kind, name in names.items():
        yield Replacement(kind, name, watched(getattr(kind, name)))
    yield wrapping.method(subprocess.Popen, "__init__", start)
    yield from wrapping.function(os, "system", start)
