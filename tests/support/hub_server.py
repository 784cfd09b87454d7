"""A loopback Hub that hands out files by name. It lists them only if it is told to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import constants


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append((self.command, path))
        if hub.silent:
            hub.closing.wait()
        elif asked := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            self.file(*asked.groups())
        elif hub.lists and (asked := re.fullmatch(r"/api/models/([^/]+/[^/]+)(/tree)?.*", path)):
            self.listing(*asked.groups())
        else:
            self.answer(404)

    do_HEAD = do_GET

    def file(self, model, revision, name):
        hub = self.server
        commit = hub.newest.get(model) if revision == "main" else revision
        if model in hub.gated and self.headers["Authorization"] != "Bearer hf_good":
            return self.answer(401, code="GatedRepo")
        if name in hub.refused:
            return self.answer(403)
        if (model, commit) not in hub.commits:
            return self.answer(404, code="RevisionNotFound" if commit else "RepoNotFound")
        if (body := hub.commits[model, commit].get(name)) is None:
            return self.answer(404, code="EntryNotFound", commit=commit)
        self.answer(200, body, commit=commit)

    def listing(self, model, tree):
        commit = self.server.newest[model]
        files = self.server.commits[model, commit]
        entries = [
            {"type": "file", "path": name, "rfilename": name, "size": len(x), "oid": etag(x)}
            for name, x in files.items()
        ]
        about = {"id": model, "sha": commit, "siblings": entries}
        self.answer(200, json.dumps(entries if tree else about).encode())

    def answer(self, status, body=b"", code=None, commit=None):
        headers = {"ETag": f'"{etag(body)}"', "X-Error-Code": code, "X-Repo-Commit": commit}
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        for name, value in headers.items():
            if value and not (status == 404 and self.server.bare):
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def etag(body):
    return hashlib.sha1(body).hexdigest()


class Hub(ThreadingHTTPServer):
    request_queue_size = 64
    lists = False
    bare = False  # like some mirrors, it does not say what it did not find
    silent = False  # like a firewall that drops every packet

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.newest, self.requests = {}, {}, []
        self.gated, self.refused, self.closing = set(), set(), threading.Event()

    def publish(self, model, folder, more=()):
        """Commit a folder's files, and `more` texts by their names. Gives the commit."""
        files = {x.name: x.read_bytes() for x in Path(folder).iterdir()}
        files |= {name: text.encode() for name, text in dict(more).items()}
        commit = self.newest[model] = etag(f"{model}{len(self.commits)}".encode())
        self.commits[model, commit] = files
        return commit

    def stop(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


@contextmanager
def loopback_hub(monkeypatch, cache):
    """huggingface_hub is pointed at it, with no token and an empty cache."""
    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_TOKEN_PATH": str(cache / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    try:
        yield hub
    finally:
        hub.stop()
