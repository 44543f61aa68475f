"""Shared by the tests in tests/e2e/restores."""

import os
import socket
from contextlib import suppress


def route(server):
    return server.worker()["last_recovery"]["route"]


def reason(server, name):
    return next(each["reason"] for each in server.worker()["routes"] if each["route"] == name) or ""


def free_fixed_port():
    """Below the ports that the kernel and Stoker hand out."""
    for port in range(10000 + os.getpid() % 5000, 16000):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            return port
    raise AssertionError("no port is free")
