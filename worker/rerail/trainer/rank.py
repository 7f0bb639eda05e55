"""`rerail.rank`, after which the ranks may do different things."""

from rerail.session import identity


def rank() -> int:
    """This worker's place in the group, from 0."""
    session = identity.current()
    if session.assignment:
        from rerail.loop import run  # here, so that under plain `python` the question loads no TensorFlow

        run.current().course.note_rank_asked()
    return session.rank
