"""The supervisor's side of ipc/worker_protocol.h, for testing the worker library alone.

It spells out the bytes itself, so a change that would break programs with an older copy of the library fails here.
"""

import os
import queue
import socket
import struct
import subprocess
import threading
from dataclasses import dataclass

from support.paths import BUILD
from support.puppet import Puppet

PYTHON_PATH = BUILD / "python"
GRANT, DETACH, ATTACH = range(3)
FROM_WORKER = ["Hello", "RegionRequest", "RegionCommit", "Warm", "Detached", "Attached", "Fault"]
HEADER = struct.Struct("=IHH")


@dataclass
class Handle:
    name: str
    device: str = ""
    nbytes: int = 0
    writable: bool = False
    fd: int | None = None

    def encode(self):
        texts = b"".join(struct.pack("=I", len(text)) + text for text in (self.name.encode(), self.device.encode()))
        return texts + struct.pack("=Q??", self.nbytes, self.writable, self.fd is not None)


def take_text(payload):
    end = 4 + struct.unpack_from("=I", payload)[0]
    return payload[4:end].decode(), payload[end:]


class Link:
    """One worker's socket. Regions are served in the background, and other messages wait for `expect`."""

    def __init__(self, stand_in):
        self.socket, self.far_end = socket.socketpair()
        self._stand_in = stand_in
        self._names = []
        self._messages = queue.Queue()
        self._reader = threading.Thread(target=self._serve, daemon=True)
        self._reader.start()

    def environment(self):
        return {"PYTHONPATH": str(PYTHON_PATH), "STOKER_FD": str(self.far_end.fileno())}

    def start(self, argv):
        env = os.environ | self._stand_in.env | self.environment()
        process = subprocess.Popen(argv, env=env, pass_fds=[self.far_end.fileno()], stdout=subprocess.PIPE, text=True)
        self._stand_in.processes.append(process)
        return process

    def send(self, kind, handles=(), prefix=b""):
        payload = prefix + b"".join(handle.encode() for handle in handles)
        fds = [handle.fd for handle in handles if handle.fd is not None]
        socket.send_fds(self.socket, [HEADER.pack(len(payload), kind, len(fds)) + payload], fds)

    def expect(self, wanted, timeout=60):
        kind, payload, fds = self._messages.get(timeout=timeout)
        assert kind == wanted, payload
        return payload, fds

    def detach(self):
        self.send(DETACH)
        self.expect("Detached")

    def send_attach(self, handles=None):
        handles = [self._stand_in.regions[name] for name in self._names] if handles is None else handles
        self.send(ATTACH, handles, struct.pack("=I", len(handles)))

    def attach(self):
        """Gives the new lifeline."""
        self.send_attach()
        return self.expect("Attached")[1][0]

    def hang_up(self):
        self.socket.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.hang_up()
        self._reader.join()
        self.socket.close()
        self.far_end.close()

    def _serve(self):
        while True:
            header, fds, _, _ = socket.recv_fds(self.socket, HEADER.size, 1)
            if not header:
                return
            length, kind, _ = HEADER.unpack(header)
            self._stand_in.descriptors += fds
            self._handle(FROM_WORKER[kind], self.socket.recv(length, socket.MSG_WAITALL) if length else b"", fds)

    def _handle(self, kind, payload, fds):
        if kind == "Hello":
            assert payload == struct.pack("=I", 1)
        elif kind == "RegionRequest":
            name, may_create = take_text(payload)
            self._names.append(name)
            self._stand_in.request(self, name, may_create == b"\1")
        elif kind == "RegionCommit":
            name, rest = take_text(payload)
            device, rest = take_text(rest)
            self._stand_in.commit(Handle(name, device, *struct.unpack_from("=Q?", rest), fds[0]))
        else:
            self._messages.put((kind, payload, fds))


class StandIn:
    """All workers share one set of names. Leaving the `with` block kills them and frees the regions."""

    def __init__(self, env=None):
        self.regions = {}
        self.descriptors = []
        self.processes = []
        self.env = env or {}
        self._creators = {}
        self._waiting = {}
        self._links = []
        self._changed = threading.Condition()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()
        for link in self._links:
            link.close()
        for fd in self.descriptors:
            os.close(fd)

    def link(self):
        self._links.append(Link(self))
        return self._links[-1]

    def worker(self):
        """A puppet that has imported `stoker`, with its socket as `link`."""
        link = self.link()
        puppet = Puppet(self.env | link.environment(), [link.far_end.fileno()])
        self.processes.append(puppet.process)
        puppet.link = link
        puppet.run("import stoker")
        return puppet

    def request(self, link, name, may_create):
        """Only one worker may create a region. Another's request can overtake its commit, and must wait for it."""
        with self._changed:
            if name in self.regions or (may_create and self._creators.setdefault(name, link) is link):
                link.send(GRANT, [self.regions.get(name, Handle(name))])
            else:
                self._waiting.setdefault(name, []).append(link)

    def commit(self, handle):
        with self._changed:
            self.regions[handle.name] = handle
            for link in self._waiting.pop(handle.name, []):
                link.send(GRANT, [handle])
            self._changed.notify_all()

    def committed(self, name):
        with self._changed:
            assert self._changed.wait_for(lambda: name in self.regions, timeout=60)
        return self.regions[name]
