"""A Hugging Face Hub on the loopback interface, with one repository."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import time
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, file_download


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # each one's files, by name
        self.main = None
        self.downloads = []  # the names of the files that were sent
        self.tokens = set()  # the Authorization headers that came
        self.after_download = lambda name: None
        # By file name, or "*" for all: an HTTP status, "gated", "drop" or "cut".
        self.faults = {}

    def push(self, folder):
        """Makes the folder's files the newest commit of `main`."""
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = {path.name: path.read_bytes() for path in folder.iterdir()}
        return self.main


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.tokens.add(self.headers["Authorization"])
        request = re.search(r"/(resolve|revision|tree)/([^/]+)/?(.*)", urlsplit(self.path).path)
        kind, revision, name = request.groups() if request else (None, None, None)
        commit = hub.main if revision == "main" else revision
        files = hub.commits.get(commit)
        fault = hub.faults.get(name, hub.faults.get("*"))
        if fault == "drop":
            return
        if fault == "gated":
            self.reply(403, {"X-Error-Code": "GatedRepo"})
        elif isinstance(fault, int):
            self.reply(fault, {})
        elif files is None:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif kind == "revision":
            info = {
                "id": "some/model",
                "sha": commit,
                "siblings": [{"rfilename": n} for n in files],
            }
            self.reply(200, {}, json.dumps(info).encode())
        elif kind == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in files.items()
            ]
            self.reply(200, {}, json.dumps(tree).encode())
        elif name not in files:
            self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            if self.command == "GET":
                hub.downloads.append(name)
                hub.after_download(name)
            headers = {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[name])}"'}
            self.reply(200, headers, files[name], is_cut=fault == "cut")

    do_HEAD = do_GET

    def reply(self, status, headers, body=b"", is_cut=False):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET" and not is_cut:
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def serve(cache):
    """Points huggingface_hub at a new Hub and at `cache`, and makes its retries immediate."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "ENDPOINT", endpoint)
        for module in constants, file_download:  # Older releases copy it.
            patch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(time, "sleep", lambda seconds: None)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
