"""Every way in which a script can learn its rank makes an understudy wait until it has one."""

import os

from rerail.errors import RerailError
from rerail.session import tf_config
from rerail.session.identity import Session
from rerail.trainer.patches import late_rank


def prepare(session: Session) -> None:
    """Patches the ways to learn the rank,
    before the script's first line in an understudy for one of several workers."""
    if not session.settings.heal:
        raise RerailError("an understudy joins the other workers by a healing, which is switched off")
    assert session.assignment
    late_rank.patch_strategies(session.assignment.peers, lambda: session.rank)
    tf_config.withhold(session.real_assignment)
    os.register_at_fork(before=session.real_assignment)  # a child has no line to the agent
