"""What a plan cannot divide, in a user's words."""

import re
from collections.abc import Iterator

from rerail.split import Plan
from rerail.split.undivided import Sized

_COSTLY_ELEMENTS = 1 << 18
_NAMED = 3
_SPARSE_UPDATE = re.compile("Scatter|SegmentSum|SparseApply|Unique")


def summary(plan: Plan, rows: int) -> Iterator[str]:
    """Describes the plan and all that it leaves undivided, for a batch of so many rows."""
    count = len(plan.rounds) or 1
    yield f"a step of {rows} rows is split between the workers, with {count} round{'s' * (count > 1)} of exchange"
    yield from (text for _, text in _undivided(plan, rows))


def notice(plan: Plan, rows: int) -> str | None:
    """A notice of what the plan leaves undivided, if some of that is costly."""
    if not (costly := [text for elements, text in _undivided(plan, rows) if elements >= _COSTLY_ELEMENTS]):
        return None
    more = f"; and {len(costly) - _NAMED} more, which `rerail check` lists" if len(costly) > _NAMED else ""
    return f"some of each step is not divided, which is right but slow: {'; '.join(costly[:_NAMED])}{more}"


def _undivided(plan: Plan, rows: int) -> list[tuple[int, str]]:
    """The undivided work, the largest first. A sparse update is left out, since one process has all its rows too."""
    found = {}
    for work in plan.whole_work:
        size = work.elements(rows)
        found[work.name] = size or 0, f"every worker computes all of {_named(work)}{_values(size)}"
    for gather in plan.gathers:
        if not _SPARSE_UPDATE.search(gather.user.op) and gather.user.name not in found:
            size = gather.tensor.elements(rows)
            found[gather.user.name] = size or 0, f"{_named(gather.user)} needs all rows{_values(size)} on every worker"
    return sorted(found.values(), key=lambda cost: -cost[0])


def _named(work: Sized) -> str:
    scope = work.name.rpartition("/")[0]
    return f"{work.op} in {scope}" if scope else work.op


def _values(count: int | None) -> str:
    return "" if count is None else f" ({count:,} values)"
