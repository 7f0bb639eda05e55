"""Noticing that the script was edited between two sessions."""

import hashlib
from pathlib import Path

from rerail.session import call_site


def code_hash() -> str:
    if not call_site.main_file():
        return ""
    return hashlib.sha256(b"".join(Path(path).read_bytes() for path in call_site.script_files())).hexdigest()[:16]
