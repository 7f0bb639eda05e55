"""Reading and writing Kubernetes YAML."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from rerail.errors import RerailError
from rerail_controller.kubernetes.manifests import Object
from rerail_controller.spec import GROUP, KIND, VERSION, JobSpec

_EXPANDED_LIMIT = 4 << 20


def read(file: Path) -> list[Object]:
    """Every document that is not empty, with Lists opened and anchors expanded. `-` is stdin."""
    try:
        data = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
        documents = [_plain(it, file) for it in yaml.safe_load_all(data) if it is not None]
    except OSError as error:
        raise RerailError(f"cannot read {file}: {error.strerror}") from None
    except yaml.reader.ReaderError as error:
        raise RerailError(
            f"{file} is not text in UTF-8 or UTF-16 (at byte {error.position}): save it as UTF-8"
        ) from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise RerailError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    opened = [
        item
        for it in documents
        for item in (it["items"] if isinstance(it, dict) and isinstance(it.get("items"), list) else [it])
    ]
    if not opened or not all(isinstance(it, dict) for it in opened):
        raise RerailError(f"{file} holds {'something other than' if opened else 'no'} Kubernetes objects")
    return opened


def _plain(document: Any, file: Path) -> Any:
    text = ""
    for piece in json.JSONEncoder(default=str).iterencode(document):
        if len(text := text + piece) > _EXPANDED_LIMIT:
            raise RerailError(f"a document of {file} is larger than Kubernetes allows")
    return json.loads(text)


def training_job(metadata: Object, spec: Object) -> Object:
    try:
        JobSpec.model_validate(spec)
    except ValidationError as error:
        first = error.errors()[0]
        raise RerailError(f"the job's {'.'.join(map(str, first['loc']))} is not valid: {first['msg']}") from None
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": metadata, "spec": spec}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Kubernetes reads more words as numbers and booleans than PyYAML does, such as 1e-3 and y.
        risky = text.lower() in ("y", "n") or text.lstrip("+-.")[:1].isdigit()
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else '"' if risky else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def write(objects: Iterable[Object]) -> None:
    sys.stdout.write(yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=120))
