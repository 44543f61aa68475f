"""A virtual machine under qemu's emulation. Its only ways in and out are forwards through ssh, on loopback."""

import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

WORK = Path(os.environ.get("STOKER_CLUSTER", ""))
PATIENCE_S = 1800
NEEDLESS = ["apt-daily.timer", "apt-daily-upgrade.timer", "e2scrub_all.timer", "e2scrub_reap.service", "getty.target"]
MASKS = [f"systemd.mask={unit}" for unit in NEEDLESS]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(look, what):
    """Returns the first true value that `look` gives. It looks seldom, since each look slows the machine down."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := look()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(2)
    return value


def run(*command, check=True, **options):
    command = list(map(str, command))
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False, **options)
    assert not check or result.returncode == 0, f"{shlex.join(command)}: {result.stdout}{result.stderr}"
    return result


class Machine:
    """It writes to an overlay of the disk. `folder` keeps its console, its journal and the logs of its helpers."""

    def __init__(self, name):
        self.folder = WORK / "logs" / name
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.scratch = Path(tempfile.mkdtemp(prefix="stoker-cluster-"))  # a socket's path must be short
        self.processes = []
        self.forwards = []
        port = free_port()
        self.ssh = ["ssh", "-F", "none", "-i", WORK / "key", "-p", str(port), "-S", self.scratch / "ssh"]
        self.ssh += ["-oBatchMode=yes", "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"]
        self.ssh += ["-oLogLevel=ERROR", "-oConnectTimeout=300", "root@127.0.0.1"]
        self.overlay = self.folder / "disk.qcow2"
        run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", WORK / "disk.raw", self.overlay)
        self.qemu = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio"]
        self.qemu += ["-accel", "tcg", "-cpu", "max,la57=off", "-m", "4G", "-device", "virtio-rng"]
        self.qemu += ["-icount", "shift=0"]  # its clock counts instructions, so a slow host trips no time-out in it
        self.qemu += ["-kernel", WORK / "vmlinuz", "-initrd", WORK / "initrd.img"]
        self.qemu += ["-append", " ".join(["root=/dev/vda rw console=ttyS0 quiet mitigations=off", *MASKS])]
        self.qemu += ["-drive", f"file={self.overlay},if=virtio,cache=unsafe"]
        self.qemu += ["-drive", f"file={WORK / 'images.raw'},format=raw,if=virtio,snapshot=on"]
        self.qemu += ["-nic", f"user,model=virtio,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"]

    def beside(self, *command):
        """Starts a program on this host, which is ended with the machine."""
        with (self.folder / f"{Path(command[0]).name}.log").open("a") as log:
            process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.processes.append(process)
        return process

    def boot(self):
        self.emulator = self.beside(*self.qemu)

        def answers():
            assert self.emulator.poll() is None, f"qemu has ended; see {self.folder}"
            return self.sh("true", check=False).returncode == 0

        wait_for(answers, "the machine's sshd")
        self.connection = self.beside(*self.ssh, "-M", "-N", *self.forwards)
        wait_for((self.scratch / "ssh").exists, "the shared connection")

    def reboot(self):
        self.sh("systemctl reboot", check=False)
        self.emulator.wait(PATIENCE_S)
        self.connection.wait(PATIENCE_S)
        self.boot()

    def sh(self, script, **options):
        return run(*self.ssh, script, **options)

    def write(self, path, text):
        self.sh(f"mkdir -p {Path(path).parent} && cat >{path}", input=text)

    def feed(self, file, script):
        with file.open("rb") as source:
            return self.sh(script, stdin=source)

    def copy_folder(self, folder, to):
        archive = Path(shutil.make_archive(self.scratch / "folder", "tar", folder))
        self.feed(archive, f"mkdir -p {to} && tar -xC {to}")

    def forward(self, direction, port, to):
        """With -L, the host's port leads to an address as the machine sees it. With -R it is the other way round."""
        option = [direction, f"127.0.0.1:{port}:{to}"]
        run(*self.ssh, "-O", "forward", *option)
        self.forwards += option

    def url_of(self, address):
        port = free_port()
        self.forward("-L", port, address)
        return f"http://127.0.0.1:{port}"

    def close(self):
        try:
            (self.folder / "journal.log").write_text(self.sh("journalctl -o short-precise", check=False).stdout)
        finally:
            for process in reversed(self.processes):
                process.kill()
                process.wait()
            self.overlay.unlink()
            shutil.rmtree(self.scratch)
