"""What the training loop may know about an input."""

from collections.abc import Sequence
from typing import Literal

from rerail.aliases import Nest
from rerail.feeds.journal import Journal
from rerail.frameworks.functions import Traced
from rerail.objects.attributes import Attributes


class Traits:
    """A kind of input sets those that apply to it. The defaults suit finite data that all ranks read alike."""

    length: int | None = None
    """The number of batches in a pass, if known."""
    endless = False
    rewinds = True
    same_on_all_ranks = True
    regular = False
    """Whether all batches have one type, apart from their number of rows."""
    share_rows: int | None = None
    """The rows in each rank's share of every batch, where that is one number."""
    reads_all: str | None = None
    """Why every worker prepares all rows, and not just its share. It is told to the user."""

    # What a resume needs beside the position.
    replay_reason: str | None = None
    """Why a resume must replay, which is to read the pass again up to the position. It is told to the user."""
    draws_in_background = False
    """Whether threads of the input's use Python's global random generators."""
    seeds_when_opened = False
    """Whether `open` seeds generators that another input may draw from too. A resume then opens no pass early."""
    attributes: Attributes | None = None
    """The attributes of the script's object that makes the batches. Checkpoints hold their changes."""
    journal: Journal | None = None
    """What has been asked of that object. Positions hold it."""
    functions: Sequence[Traced] = ()
    """The functions of a tf.data pipeline. Checkpoints hold the lookup tables that they use."""
    has_revised_order = False
    """Whether the first release gave other batches, so that what it has stored of them is not compared."""

    # What shows that the data was edited.
    size: int | None = None
    """The number of rows or batches in all, if known."""
    held: Nest = ()
    """The arrays that the rows are taken from, where those are known."""
    known_by: Literal["arrays", "example", "first read"] = "example"
    """What tells this data from other data: `held` alone, or also an example, or also the first batch of training."""
