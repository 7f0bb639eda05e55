"""gcp-storage-emulator on loopback, with what gcsfs uses of GCS and the emulator lacks."""

import functools
from http.server import HTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import buckets
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage
from google.api_core import exceptions

from tests.flaky_proxy import InBackground

BUCKET = "bucket"


def environment(address):
    """gcsfs and google-auth would otherwise look for credentials, and each call the metadata server."""
    quiet = {"FSSPEC_GS_TOKEN": "anon", "NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "1"}
    return quiet | {"STORAGE_EMULATOR_HOST": f"http://{address}", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


class Server(InBackground, HTTPServer):
    def __init__(self):
        self.storage = _Storage(use_memory_fs=True)
        buckets.create_bucket(BUCKET, self.storage)
        super().__init__(("127.0.0.1", 0), functools.partial(_Handler, self.storage))
        self.address = f"127.0.0.1:{self.server_port}"


class _Storage(Storage):
    """As in a hierarchical bucket, an upload makes its folders, and they stay until they are deleted."""

    def __init__(self, **options):
        super().__init__(**options)
        self.folders, self.lists_folders = set(), False

    def create_file(self, bucket, name, *args, **kwargs):
        self.folders |= {name[: end + 1] for end, letter in enumerate(name) if letter == "/"}
        return super().create_file(bucket, name, *args, **kwargs)

    def get_file_list(self, bucket, prefix=None, delimiter=None, *args, **kwargs):
        files, prefixes = super().get_file_list(bucket, prefix, delimiter, *args, **kwargs)
        if self.lists_folders:
            inside = [name.removeprefix(prefix) for name in self.folders if name.startswith(prefix)]
            prefixes = sorted({*prefixes, *(prefix + name for name in inside if name.count("/") == 1)})
        return files, prefixes


class _Handler(RequestHandler):
    def do_GET(self):
        """A generation that has been replaced is not found."""
        url = urlsplit(self.path)
        query = parse_qs(url.query)
        self.storage.lists_folders = "includeFoldersAsPrefixes" in query
        if "generation" in query and query["generation"] != [self._generation(unquote(url.path.partition("/o/")[2]))]:
            self.send_error(404)
        else:
            super().do_GET()

    def _generation(self, name):
        try:
            return self.storage.get_file_obj(BUCKET, name)["generation"]
        except NotFound:
            return None

    def do_POST(self):
        """GCS takes an upload's chunks by POST as well as by PUT."""
        if "upload_id=" in self.path:
            self.do_PUT()
        else:
            super().do_POST()


class ControlPlane:
    """Stands in for the gRPC client by which gcsfs learns that a bucket is hierarchical, and handles its folders.

    Each call goes through the retries that gcsfs gives it. A method's next `faults` are raised in place of its answers.
    """

    def __init__(self, storage):
        self._storage, self.faults = storage, {}

    def __getattr__(self, method):
        answer = object.__getattribute__(self, f"_{method}")

        async def attempt(request):
            if self.faults.get(method):
                raise self.faults[method].pop()
            return answer(request)

        return lambda retry, request=None, **_: retry(attempt)(request)

    def _get_storage_layout(self, _):
        return SimpleNamespace(location_type="region", hierarchical_namespace=SimpleNamespace(enabled=True))

    def _get_folder(self, request):
        if _folder(request) not in self._storage.folders:
            raise exceptions.NotFound(request.name)
        return SimpleNamespace(name=request.name, create_time=None, update_time=None, metageneration=1)

    async def _list_folders(self, request):
        for name in sorted(self._storage.folders):
            if name.startswith(request.prefix):
                yield self._get_folder(SimpleNamespace(name=f"{request.parent}/folders/{name}"))

    def _delete_folder(self, request):
        self._get_folder(request)
        folder = _folder(request)
        names = [*self._storage.folders, *self._storage.objects[BUCKET]]
        if any(name.startswith(folder) and name != folder for name in names):
            raise exceptions.FailedPrecondition("the folder is not empty")
        self._storage.folders.remove(folder)


def _folder(request):
    return request.name.partition("/folders/")[2].rstrip("/") + "/"
