"""What a check reports. Importing this loads no TensorFlow."""

from dataclasses import dataclass

FILE = "findings.json"
FATAL = ("endless", "shape", "type", "out-of-range", "ranks-differ", "cannot-train")
"""Kinds with which training would fail or never end, so that the checks that train are left out."""


@dataclass(frozen=True)
class Finding:
    """One mistake in a script, with how to mend it."""

    kind: str
    evidence: str
    mend: str
