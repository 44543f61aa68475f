"""A Hugging Face hub on loopback. Like the real one, it redirects to a second server for the weights."""

import contextlib
import hashlib
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

MODEL = "acme/tiny"


@dataclass
class Request:
    server: str  # "hub" or "store"
    method: str
    name: str
    authorization: str | None
    range: str | None


class MockHub:
    def __init__(self, folder):
        self.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.commit = "c0" * 20
        self.token = None  # if set, the model is gated
        self.weights_headers = {}  # replace those that describe a weight file
        self.honours_ranges = True
        self.send_weights = lambda handler, body: handler.wfile.write(body)
        self.refusals = {"hub": [], "store": []}  # (status, headers) for the next requests to each server
        self.requests = []
        self._servers = {role: self._serve(role) for role in ("hub", "store")}

    def url(self, role="hub"):
        return f"http://127.0.0.1:{self._servers[role].server_port}"

    def etag(self, name):
        return hashlib.sha256(self.files[name]).hexdigest()

    def downloads(self):
        return [request for request in self.requests if request.server == "store" and request.method == "GET"]

    def close(self):
        for server in self._servers.values():
            server.shutdown()
            server.server_close()

    def _serve(self, role):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.role = self, role
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        return server


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        route, name = unquote(self.path).rsplit("/", 1)
        authorization = self.headers["Authorization"]
        hub.requests.append(Request(self.server.role, self.command, name, authorization, self.headers["Range"]))
        if refusals := hub.refusals[self.server.role]:
            self.reply(*refusals.pop(0))
        elif self.server.role == "store":
            self.send_from_store(hub, hub.files[name])
        elif hub.token and authorization != f"Bearer {hub.token}":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        elif route == "/resolve-cache":
            self.reply(200, {"Content-Length": len(hub.files[name]), "ETag": f'W/"{hub.etag(name)}"'})
            if self.command == "GET":
                self.wfile.write(hub.files[name])
        elif route not in (f"/{MODEL}/resolve/main", f"/{MODEL}/resolve/{hub.commit}"):
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif name not in hub.files:
            self.reply(404, {"X-Error-Code": "EntryNotFound"})
        else:
            self.redirect(hub, name)

    do_HEAD = do_GET

    def redirect(self, hub, name):
        headers = {"X-Repo-Commit": hub.commit, "Content-Length": 0, "Location": f"/resolve-cache/{quote(name)}"}
        if name.endswith(".safetensors"):
            headers["Location"] = f"{hub.url('store')}/{quote(name)}"
            headers |= {
                "X-Linked-ETag": f'"{hub.etag(name)}"',
                "X-Linked-Size": len(hub.files[name]),
            } | hub.weights_headers
        self.reply(302, headers)

    def send_from_store(self, hub, contents):
        start = 0
        if self.headers["Range"] and hub.honours_ranges:
            start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        headers = {"Content-Length": len(contents) - start}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(contents) - 1}/{len(contents)}"
        self.reply(206 if start else 200, headers)
        with contextlib.suppress(ConnectionError):
            hub.send_weights(self, contents[start:])

    def reply(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass
