"""The errors that rerail raises on purpose."""


class RerailError(Exception):
    """Something that a retry cannot mend. The message says what happened, to what, and what to do."""


class DamagedError(RerailError):
    """A stored file is missing, cut short or changed."""
