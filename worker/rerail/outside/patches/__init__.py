"""What puts Python's and the libraries' functions through `Dealings`, one family to a file."""

from collections.abc import Iterator

from rerail.frameworks.replacement import Replacement
from rerail.outside.dealings import Dealings
from rerail.outside.patches import changes, compression, listings, opening


def file_patches(dealings: Dealings) -> Iterator[Replacement]:
    for family in (listings, changes, opening, compression):
        yield from family.replacements(dealings)
