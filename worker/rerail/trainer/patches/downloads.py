"""Making `get_file`, and so `keras.datasets` and pretrained weights, safe on every rank at once and under a kill."""

import contextlib
import functools
import inspect
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from rerail.frameworks.adapters.adapter import Adapter
from rerail.rundir import locks


def patch(adapter: Adapter, unseen: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Has the ranks that share a cache take turns, so that the first downloads and the others find that done."""
    module, extractor = adapter.extractor
    names = vars(module)
    get_file, retrieve, extract = names["get_file"], names["urlretrieve"], names[extractor]

    @functools.wraps(get_file)
    def get_file_in_turn(*positional: object, **named: object) -> object:
        given = inspect.signature(get_file).bind(*positional, **named).arguments.get("cache_dir")
        with unseen(), _locked(Path(given or os.environ.get("KERAS_HOME") or "~/.keras").expanduser()):
            return get_file(*positional, **named)

    names.update({"urlretrieve": _whole(retrieve), extractor: _once(extract)})
    # Keras's modules have each imported the function by name.
    for name, holder in list(sys.modules.items()):
        if name.startswith((f"{adapter.name}.", "tensorflow.keras.")) and vars(holder).get("get_file") is get_file:
            vars(holder)["get_file"] = get_file_in_turn


def _locked(cache: Path) -> contextlib.AbstractContextManager[None]:
    with contextlib.suppress(OSError):  # then Keras has no cache there either
        cache.mkdir(parents=True, exist_ok=True)
    return locks.if_possible(cache / ".rerail-download.lock")


def _whole(retrieve: Callable[..., object]) -> Callable[..., None]:
    """Downloads under another name first, since Keras takes any file that is there for whole unless it has a hash."""

    def retrieve_whole(url: str, filename: str, *rest: object) -> None:
        partial = Path(f"{filename}.rerail-partial")
        try:
            retrieve(url, str(partial), *rest)
            partial.replace(filename)
        finally:
            partial.unlink(missing_ok=True)

    return retrieve_whole


def _once(extract: Callable[..., bool]) -> Callable[..., bool]:
    """Unpacks an archive only once. Keras would at every call, over the files that another rank is reading."""

    def extract_once(file_path: str, path: str = ".", archive_format: object = "auto") -> bool:
        archive, folder = Path(file_path), Path(path)
        mark, facts = archive.with_name(f".{archive.name}.rerail-unpacked"), archive.stat()
        source = [facts.st_size, facts.st_mtime_ns, str(folder.resolve())]
        with contextlib.suppress(OSError, ValueError):
            known, entries = json.loads(mark.read_text())
            if known == source and all((folder / entry).exists() for entry in entries):
                return True
        if done := extract(file_path, path, archive_format):
            mark.write_text(json.dumps([source, os.listdir(folder)]))
        return done

    return extract_once
