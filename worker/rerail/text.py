"""A job's output and messages, on their way to a person."""

import re
import sys

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str) -> str:
    """Text that cannot steer a terminal, and that UTF-8 can encode.

    Colours and other escape sequences are dropped. Any other control character but a newline or a tab is spelled out.
    """
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], _ESCAPES.sub("", text).replace("\r\n", "\n"))


def warn(message: str) -> None:
    print(f"rerail: warning: {message}", file=sys.stderr, flush=True)


def last_drawn(line: bytes) -> str:
    """The line as a terminal would leave it: a progress bar redraws it after each carriage return."""
    return line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")


class Lines:
    """Cuts a stream of output into lines, in linear time and bounded memory."""

    def __init__(self, longest: float = 1 << 20) -> None:
        """A line is broken after about `longest` bytes."""
        self._longest = longest
        self._unfinished = bytearray()

    def add(self, chunk: bytes) -> list[str]:
        """The lines that `chunk` completes. An empty chunk ends the stream."""
        *lines, rest = (chunk or b"\n" * bool(self._unfinished)).split(b"\n")
        if lines:
            lines[0], self._unfinished = bytes(self._unfinished + lines[0]), bytearray()
        self._unfinished += rest
        if b"\r" in rest:
            drawn = self._unfinished.rstrip(b"\r")
            self._unfinished = drawn.rpartition(b"\r")[2] + b"\r" * rest.endswith(b"\r")
        if len(self._unfinished) > self._longest:
            lines.append(bytes(self._unfinished))
            self._unfinished = bytearray()
        return list(map(last_drawn, lines))
