"""The errors that rerail raises on purpose."""

import contextlib
from collections.abc import Iterator


class RerailError(Exception):
    """Something that a retry cannot mend. The message says what happened, to what, and what to do."""


class NoSuchStepError(RerailError):
    """A run has checkpoints, but none of the step that was asked for."""


class DamagedError(RerailError):
    """A stored file is missing, cut short or changed."""


class MissingError(DamagedError):
    """A record is not there."""


class TornError(DamagedError):
    """A record is not whole, as after a crash in the middle of writing it."""


@contextlib.contextmanager
def importing_frameworks() -> Iterator[None]:
    """Explains a failed import of code that uses private names, which another TensorFlow or Keras may have moved."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if isinstance(error, ModuleNotFoundError) and "." not in (error.name or ""):
            raise  # a whole package is not installed
        raise RerailError(
            f"rerail cannot work with this TensorFlow or Keras ({error}): upgrade rerail, or install versions "
            "that its README names"
        ) from error
