"""How commands print and fail."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.control import strip_control_codes
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from rerail.text import plain

FAILED, WRONG_CALL = 1, 2

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# Users' text must stay text: no markup, no highlighting, no line breaks of ours.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def say(message: str, style: str | None = "dim") -> None:
    err.print(f"rerail: {plain(message)}", style=style)


def print_lines(lines: Sequence[str], console: Console = out, end: str = "\n") -> None:
    """Prints the lines as one piece: laying each out would cost a second of CPU for each megabyte."""
    if lines:
        console.print(Segments([Segment(strip_control_codes("\n".join(lines)) + end)]), end="")


def fail(message: str, status: int = FAILED) -> NoReturn:
    say(f"error: {message}", "red")
    raise typer.Exit(status)


@contextlib.contextmanager
def as_wrong_call(kind: type[Exception]) -> Iterator[None]:
    """Around work in which that kind of error means that the command's arguments are wrong."""
    try:
        yield
    except kind as error:
        fail(str(error), WRONG_CALL)


def print_json(value: object) -> None:
    json.dump(value, sys.stdout, indent=2, default=str)
    print()


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(*(column.upper() for column in columns), box=None, pad_edge=False)
    for row in rows:
        result.add_row(*(Text("-" if cell is None else plain(str(cell))) for cell in row))
    return result


def wide() -> Console:
    """The console for tables. When the output is not a terminal, it is wide enough never to cut a line."""
    return out if out.is_terminal else Console(width=10_000)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    wide().print(table(columns, rows))


def size(count: float) -> str:
    unit = min(4, (len(str(int(count))) - 1) // 3)
    return f"{count / 1000**unit:.{1 if unit else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def step_costs(seconds: dict[str, float]) -> str:
    return ", ".join(
        f"{use} {1000 * cost:,.1f} ms" for use, cost in sorted(seconds.items(), key=lambda pair: -pair[1]) if cost
    )


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
