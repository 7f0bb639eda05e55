"""Whether a stage has other data than its checkpoint was trained on."""

from rerail.aliases import Json
from rerail.checkpoint.reader import SavedState
from rerail.feeds import summaries
from rerail.feeds.feed import Feed
from rerail.loop.run import Run
from rerail.rundir.records import Call
from rerail.state.data_state import DataState


def other_data(run: Run, data: DataState, saved: SavedState | None, call: Call | None) -> list[str]:
    """The names of the inputs that differ. Each feed gets the summary that the stage's checkpoints will hold.

    A recovery looks at no data, since what it restores is what the run would have had without the fault.
    Every rank must ask.
    """
    if not run.past.directory:
        return []
    recorded = (saved and saved.record.summaries) or {}
    # Validation follows callbacks, which may have changed what a pipeline's Python code gives.
    feeds = [feed for feed in data.feeds if feed is data.feeds[0] or not feed.source.draws_in_background]
    if not saved or run.past.recovers:
        for feed in feeds:
            feed.summary = recorded.get(feed.name)
            if feed.summary is None and (not saved or feed.source.known_by == "first read"):
                feed.summarize_when_cheap()
        return []
    if not saved.manifest.finished:  # a pipeline may read a Python iterator, whose batches must be left to it
        feeds = [feed for feed in feeds if not feed.source.draws_in_background]
    comparable = {
        feed.name: recorded.get(feed.name) for feed in feeds if feed.source.same_on_all_ranks or not saved.resized
    }
    differing = [feed.name for feed in feeds if _differs(run, feed, comparable.get(feed.name))]
    if saved.record.summaries is None and call and (before := saved.manifest.calls[-1]):  # it has only a checksum
        return [data.feeds[0].name] if before.data != call.data else []
    return differing


def _differs(run: Run, feed: Feed, recorded: Json) -> bool:
    """An input that gives another first batch each time that it is read cannot be compared."""
    feed.summarize()
    first = feed.summary
    if not any(run.group.gather(recorded is not None and not summaries.are_alike(recorded, first))):
        return False
    feed.summarize()
    return all(run.group.gather(summaries.are_alike(first, feed.summary)))
