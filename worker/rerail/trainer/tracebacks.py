"""An exception of the script's, as text whose last line can stand alone in a status."""

import itertools
import re
import traceback
from pathlib import Path

from rerail.session import call_site
from rerail.text import plain

_PACKAGE = str(Path(__file__).parent.parent)
_STEP = str(Path(_PACKAGE, "step"))
_FRAME = re.compile(r'File "(.+)", line ([0-9]+)')
# What Keras and TensorFlow put around the message of an error in a traced function.
_WRAPPING = re.compile(
    r"""^(\ *)File\ ".*\n(?:\1\ +.*\n)*  # a frame, with its source
    | ^\ *(?:Graph\ execution\ error|in\ user\ code|Traceback|Detected\ at\ node|Exception\ encountered\ when).*
    | ^\ *(?:<stack\ traces\ unavailable>|[0-9]+\ root\ error\(s\)\ found\.)
    | \{\{function_node\ .*?\}\} | \[\[.*?\]\] | \[Op:.*?\](?:\ name:.*)?
    """,
    re.MULTILINE | re.VERBOSE,
)
_LONGEST_MESSAGE = 400


def describe(error: BaseException) -> str:
    """The traceback, without the frames that only launched the script.

    For an error in a traced step, or one of several lines, a last line names the exception and the script's own line.
    """
    frames = error.__traceback__
    while frames and frames.tb_next and _is_launching(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    if isinstance(error, SyntaxError) and frames and not frames.tb_next:
        frames = None
    text = plain("".join(traceback.format_exception(type(error), error, frames)).rstrip())
    if isinstance(error, SyntaxError):
        return text

    kind, _, message = plain("".join(traceback.format_exception_only(error))).strip().partition(": ")
    places = [(frame.f_code.co_filename, str(line)) for frame, line in traceback.walk_tb(frames)]
    if "\n" not in message and not any(file.startswith(_STEP) for file, _ in places):
        return text
    # An error of a graph's op quotes the frames that made the op, which say more than those that ran the graph.
    own = [f" (at {file}:{line})" for file, line in (*places, *_FRAME.findall(message)) if _is_own(file)]
    headline = ": ".join(filter(None, [kind.rpartition(".")[2], _first_paragraph(message)]))
    return f"{text}\n{headline}{''.join(own[-1:])}"


def _first_paragraph(message: str) -> str:
    lines = [line.strip() for line in _WRAPPING.sub("", f"{message}\n").strip().splitlines()]
    return " ".join(itertools.takewhile(bool, lines))[:_LONGEST_MESSAGE]


def _is_launching(file: str) -> bool:
    return file.startswith((_PACKAGE, "<frozen"))


def _is_own(file: str) -> bool:
    """Whether it is the script's code, which may be an installed module too."""
    return call_site.author_of_file(file) == "script" and "__autograph_generated" not in file
