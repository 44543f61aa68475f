"""A server that is slow to start, for the guides. It knows nothing of Stoker, and needs only Python.

python3 server.py PORT
"""

import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

print("loading greeting.txt")
greeting = Path("greeting.txt").read_bytes()
if not greeting.strip():
    sys.exit("greeting.txt is empty")
time.sleep(2)  # stands for loading a model


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(greeting)))
        self.end_headers()
        self.wfile.write(greeting)


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
