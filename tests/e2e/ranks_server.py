"""ranks_server.py PORT -tp RANKS [--mib SIZE,...] [--also WHAT]: ranks that know nothing of Stoker.

Each rank has weights, and two mailboxes that the rank before it writes to. One is shared as NCCL shares its buffers:
virtual memory, whose descriptor goes to a datagram socket. The other is shared through a legacy IPC handle.
The front process outlives a rank's death, and then never answers again.

    /ring/WORD     sends the word through every mailbox, and says what arrived
    /write/RANK    damages that rank's weights
    /reconnect     replaces all the mailboxes
"""

import argparse
import array
import ctypes
import json
import os
import socket
import sys
import uuid
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from http.server import BaseHTTPRequestHandler, HTTPServer

parser = argparse.ArgumentParser()
parser.add_argument("port", type=int)
parser.add_argument("-tp", type=int)
parser.add_argument("--mib", default="4", help="of each rank's weights; the last is that of the rest")
parser.add_argument("--also", default="", help="something that a test is about")
options = parser.parse_args()

BIRTH = uuid.uuid4().hex  # the same in every copy of one snapshot
MAILBOX = c_size_t(2 << 20)
NONE = c_uint64(0)
driver = ctypes.CDLL("libcuda.so.1")


class IpcHandle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_byte * 64)]


def cuda(call, *arguments):
    result = getattr(driver, call)(*arguments)
    assert result == 0, f"{call} gave {result}"


def got(call, *arguments, kind=c_uint64):
    """What the call writes to its first argument."""
    value = kind()
    cuda(call, byref(value), *arguments)
    return value


def write(address, text):
    cuda("cuMemcpy", address, ctypes.create_string_buffer(text.encode(), 64), c_size_t(64))
    cuda("cuCtxSynchronize")


def read(address):
    text = ctypes.create_string_buffer(64)
    cuda("cuMemcpy", text, address, c_size_t(64))
    return text.value.decode()


def slot(mailbox, word):
    """The canary has a place of its own, so that it leaves the last client's word there."""
    return c_uint64(mailbox.value + 64 * (word == "canary"))


def name_of(rank):
    return f"\0tmp/nccl-socket-{rank % options.tp}-{BIRTH}"


class Rank:
    def __init__(self, index):
        self.index = index
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(name_of(index))
        self.mapped = []
        if options.also == "own-numbers":
            os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[index]
        cuda("cuInit", 0)
        self.gpus = got("cuDeviceGetCount", kind=c_int).value
        self.device = 0 if options.also == "own-numbers" or "NCCL_MULTI_RANK_GPU_ENABLE" in os.environ else index
        self.readers = [self.device]
        cuda("cuCtxPushCurrent_v2", got("cuDevicePrimaryCtxRetain", self.device, kind=c_void_p))
        sizes = options.mib.split(",")
        self.weights = got("cuMemAlloc_v2", c_size_t(int(sizes[min(index, len(sizes) - 1)]) << 20))
        self.small = got("cuMemAlloc_v2", c_size_t(4096))  # which the driver's checkpoint carries
        write(self.weights, f"weights {index}")
        write(self.small, BIRTH)
        if index == options.tp - 1:
            self.do_the_unusual()

    def do_the_unusual(self):
        if options.also == "multicast":
            got("cuMulticastCreate", None)
        if options.also == "small-ipc":
            got("cuIpcOpenMemHandle_v2", got("cuIpcGetMemHandle", self.small, kind=IpcHandle), 1)
        if options.also in ("kept-descriptor", "ownerless"):
            handle = self.create()
            descriptor = got("cuMemExportToShareableHandle", handle, 1, NONE, kind=c_int).value
        if options.also == "ownerless":
            got("cuMemImportFromShareableHandle", c_void_p(descriptor), 1)
            cuda("cuMemRelease", handle)
            os.close(descriptor)
        if options.also == "unseen-import":  # in a way that no preloaded library can see
            find = ctypes.CDLL(None).dlvsym
            find.restype = c_void_p
            plain = ctypes.CFUNCTYPE(c_void_p, c_void_p, ctypes.c_char_p)(find(None, b"dlsym", b"GLIBC_2.34"))
            ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)(plain(driver._handle, b"cuMulticastCreate"))(byref(NONE), None)
            NONE.value = 0
        if options.also == "peer":
            own = got("cuCtxGetCurrent", kind=c_void_p)
            cuda("cuCtxPushCurrent_v2", got("cuDevicePrimaryCtxRetain", 0, kind=c_void_p))
            cuda("cuCtxEnablePeerAccess", own, 0)
            got("cuCtxPopCurrent_v2", kind=c_void_p)
            self.readers.append(0)
        assert options.also != "no-library" or "stoker-slabs" not in os.environ.get("LD_PRELOAD", "")

    def create(self):
        return got("cuMemCreate", MAILBOX, (c_int * 8)(1, 1, 1, self.device), NONE)

    def map(self, handle):
        address = got("cuMemAddressReserve", MAILBOX, NONE, NONE, NONE)
        cuda("cuMemMap", address, MAILBOX, NONE, handle, NONE)
        cuda("cuMemSetAccess", address, MAILBOX, (c_int * 3)(1, self.device, 3), c_size_t(1))
        self.mapped.append((address, handle))
        return address

    def offer(self):
        """Makes its mailboxes before it frees the old ones, so that it has old and new handles at once."""
        old, self.mapped = self.mapped, []
        handle = self.create()
        inboxes = [self.map(handle), got("cuMemAlloc_v2", MAILBOX)]
        for address, old_handle in old:
            assert got("cuMemRetainAllocationHandle", address).value == old_handle.value
            cuda("cuMemRelease", old_handle)
            cuda("cuMemRelease", old_handle)
            cuda("cuMemUnmap", address, MAILBOX)
            cuda("cuMemAddressFree", address, MAILBOX)
        if old:
            cuda("cuIpcCloseMemHandle", self.outboxes[1])
            cuda("cuMemFree_v2", self.inboxes[1])
        self.inboxes = inboxes
        descriptor = got("cuMemExportToShareableHandle", handle, 1, NONE, kind=c_int).value
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))]
        legacy = got("cuIpcGetMemHandle", inboxes[1], kind=IpcHandle)
        self.socket.sendmsg([bytes(legacy)], rights, 0, name_of(self.index - 1))
        os.close(descriptor)

    def accept(self):
        legacy, (descriptor,), *_ = socket.recv_fds(self.socket, 64, 1)
        self.outboxes = [self.map(got("cuMemImportFromShareableHandle", c_void_p(descriptor), 1))]
        self.outboxes.append(got("cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(legacy), 1))
        os.close(descriptor)

    def send(self, word):
        for address in self.outboxes:
            write(slot(address, word), f"{word} from {read(self.weights)}")

    def receive(self, word):
        assert read(self.small) == BIRTH
        if options.also != "no-library":
            for address in [self.weights, *self.inboxes]:
                assert got("cuPointerGetAttribute", 9, address, kind=c_int).value == self.device
            reached = [(device, self.weights) for device in self.readers] + [(self.device, self.outboxes[0])]
            for device, address in reached:
                assert got("cuMemGetAccess", (c_int * 2)(1, device), address).value == 3
        return [read(slot(address, word)) for address in self.inboxes]

    def damage(self, index):
        if int(index) == self.index:
            write(self.weights, "rubbish")

    def describe(self):
        return [bytes(got("cuDeviceGetUuid_v2", self.device, kind=ctypes.c_ubyte * 16))[-1], self.gpus]


def run_rank(index, link):
    rank = Rank(index)
    print("null", file=link, flush=True)
    for line in link:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(rank, method)(*arguments)), file=link, flush=True)


def on_all(*call):
    for link in links if call else []:
        print(json.dumps(call), file=link, flush=True)
    return [json.loads(link.readline()) for link in links]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        verb, _, rest = self.path[1:].partition("/")
        answer = {"birth": BIRTH}
        try:
            if verb == "write":
                on_all("damage", rest)
            if verb == "reconnect":
                on_all("offer"), on_all("accept")
            if verb == "ring":
                on_all("send", rest)
            if verb != "health":
                answer["mail"] = on_all("receive", rest)
                answer["gpus"], answer["seen"] = zip(*on_all("describe"), strict=True)
        except (ValueError, OSError):
            os.read(os.pipe()[0], 1)
        reply = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


links = []
for index in range(options.tp):
    near, far = socket.socketpair()
    if os.fork() == 0:
        run_rank(index, far.makefile("rw"))
        sys.exit()
    far.close()
    links.append(near.makefile("rw"))
on_all(), on_all("offer"), on_all("accept")
print("the ranks are up", flush=True)  # so that the supervisor has the log open before a test counts its descriptors
HTTPServer(("127.0.0.1", options.port), Handler).serve_forever()
