"""A program that tells each client what it sent, and misbehaves on request: mirror_server.py NAME"""

import base64
import hashlib
import json
import os
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

EVENT = b'data: {"choices": [{"index": 0, "text": "one"}]}\n\n'
ENGINE = os.environ.get("ENGINE")  # the condition of the engine that it stands for
WAITED = threading.Event()  # until then, the engine answers its canary
WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def flood():
    while True:
        os.write(1, b"x\n" * 32768)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.headers["Upgrade"]:
            return self.echo_websocket()
        size = int(self.headers.get("Content-Length", 0))
        start = self.rfile.read(min(size, 1 << 16))
        for offset in range(len(start), size, 1 << 16):
            self.rfile.read(min(size - offset, 1 << 16))
        if b'"stream":true' in start.replace(b" ", b""):
            return self.stream_without_ending(start)
        if b"poison" in start:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.path == "/flood":
            threading.Thread(target=flood, daemon=True).start()
        if ENGINE and self.path == "/metrics":
            print("scraped", flush=True)
            return self.reply(f"vllm:generation_tokens_total {time.time() if ENGINE == 'busy' else 0}\n")
        if self.path == "/wait" or (self.path == "/v1/completions" and ENGINE in ("hung", "busy") and WAITED.is_set()):
            WAITED.set()
            print("waiting", flush=True)
            while not Path("go-on").exists():
                time.sleep(0.01)
        answer = {"name": sys.argv[1], "path": self.path, "bytes": size, "greeting": os.environ.get("GREETING")}
        return self.reply(
            json.dumps(answer | {"headers": {name.lower(): value for name, value in self.headers.items()}})
        )

    do_POST = do_OPTIONS = do_GET

    def reply(self, text):
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def stream_without_ending(self, request):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        if b"slow poison" in request:
            self.wfile.write(EVENT)
        if b"poison" in request:
            os.kill(os.getpid(), signal.SIGKILL)
        if Path("bad-luck").exists():
            Path("bad-luck").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        self.wfile.write(EVENT + (b"data: [DONE]\n\n" if b"finish" in request else EVENT[:20]))
        threading.Event().wait()

    def echo_websocket(self):
        """For frames of under 126 bytes."""
        digest = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode()).digest()
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
        self.end_headers()
        self.close_connection = True
        while len(head := self.rfile.read(6)) == 6 and head[0] != 0x88:
            payload = bytes(byte ^ head[2 + i % 4] for i, byte in enumerate(self.rfile.read(head[1] & 0x7F)))
            self.wfile.write(bytes([0x8A if head[0] == 0x89 else head[0], len(payload)]) + payload)

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 256
ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
