"""Noticing that the script was edited between two sessions."""

import hashlib
import os
import sys
from pathlib import Path


def code_hash() -> str:
    """Of the script and the modules that it has imported from its own folder."""
    main = getattr(sys.modules["__main__"], "__file__", None)
    if not main:
        return ""
    folder = os.path.dirname(os.path.realpath(main)) + os.sep
    paths = {
        os.path.realpath(main),
        *(vars(it).get("__file__") for it in list(sys.modules.values()) if hasattr(it, "__dict__")),
    }
    digest = hashlib.sha256()
    for path in sorted(it for it in paths if isinstance(it, str) and it.startswith(folder) and "-packages" not in it):
        if os.path.isfile(path):
            digest.update(Path(path).read_bytes())
    return digest.hexdigest()[:16]
