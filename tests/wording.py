"""Checking a message by its key words, so that the rest of its sentence can be rewritten."""

import re


def says(text, words):
    """Whether one line of the text has the words. In them, `...` stands for anything."""
    return bool(re.search(".*".join(map(re.escape, re.split(r" ?\.\.\. ?", words))), text))
