"""Follows a page from its first block to its last, as a reader would, in a home folder of its own.

- Each line of an `sh` block is typed. `stoker run` and `stoker serve` get a terminal of their own. A line fails if,
  and only if, it ends in `# fails`; and `curl` gets an error only with `# gets an error`.
- A `toml` block is saved under the name in its first line, such as `# stoker.toml`.
- Each line of a `text` block must be among those that the last `sh` block printed. Figures and ids may differ, and
  `...` stands for any text.
"""

import os
import re
import shlex
import subprocess

from docs.manual import ENGINES, blocks_of, commands_to_run
from huggingface_hub.constants import HF_HUB_CACHE
from support.paths import BUILD, PATH_WITH_THIS_PYTHON, ROOT, SMOLLM
from support.server import PATIENCE_S, Server, wait_for

SHOWN_HOME = "/root"
ANY_PORT = 'listen = "127.0.0.1:0"\n'
FIGURE = r"\b[0-9a-f]{16}\b|(?<![:\w])\d[\d.:TZ-]*(?: (?:us|ms|s|B|[KMG]iB)\b)?|(?<=127\.0\.0\.1:)\d+"


def is_shown(line, output):
    def plain(text):
        return " ".join(re.sub(FIGURE, "N", text.replace("localhost", "127.0.0.1")).split())

    pattern = ".*".join(map(re.escape, plain(line).split("...")))
    return any(re.fullmatch(pattern, plain(each)) for each in output.splitlines())


def is_settled(worker):
    coming = any(route["configured"] and not route["available"] for route in worker["routes"])
    busy = worker["activity"] or any(each["state"] not in ("ready", "parked") for each in worker["instances"])
    return not busy and (worker["state"] in ("parked", "failed") or (worker["state"] == "ready" and not coming))


class Reader:
    def __init__(self, home, programs=BUILD / "bin", examples=ROOT / "examples"):
        self.home = home
        self.cwd = home / "checkout"
        self.cwd.mkdir(parents=True)
        (self.cwd / "examples").symlink_to(examples)
        self.env = {
            "HOME": str(home),
            "PATH": f"{programs}:{ENGINES}:{PATH_WITH_THIS_PYTHON}",
            "STOKER_STATE_DIR": str(home / ".local/state/stoker"),
            "HF_HUB_CACHE": HF_HUB_CACHE,
            "HF_HUB_OFFLINE": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "no_proxy": "*",
        }
        (home / ".local/state").mkdir(parents=True)
        self.server = None
        self.output = ""  # of the last block
        self.pid = None  # of the replica that the last `status` showed

    def follow(self, page):
        for block in blocks_of(page):
            if block.language == "sh":
                # The script ends by running this, after a build that the tests have made already.
                text = re.sub(r"^tools/quickstart +#.*", f"stoker serve {SMOLLM}", block.text, flags=re.MULTILINE)
                self.output = "\n".join(self.type(line) for line in commands_to_run(text))
            elif block.language == "toml":
                (self.cwd / re.match(r"# (\S+)\n", block.text)[1]).write_text(ANY_PORT + block.text)
            else:
                assert block.language == "text", block.place
                missing = [line for line in block.text.splitlines() if line and not is_shown(line, self.output)]
                assert not missing, f"{block.place} shows {missing}, but the output was:\n{self.output}"

    def type(self, line):
        words = shlex.split(line, comments=True)
        if words[0] == "export":  # of the PATH, which is set already
            assert line == 'export PATH="$PWD/build/bin:$PATH"'
            return ""
        if words[0] == "cd":
            self.cwd = self.cwd / words[1].replace("~", str(self.home))
            return ""
        output = self.start(*words[1:]) if words[:2] in (["stoker", "run"], ["stoker", "serve"]) else self.run(line)
        if shown := re.search(r"^  replica +pid (\d+)", output, re.MULTILINE):
            self.pid = shown[1]
        return output.replace(str(self.home), SHOWN_HOME)

    def start(self, command, *arguments):
        self.close()
        config = self.cwd / "stoker.toml"
        if command == "run" and not config.read_text().startswith(ANY_PORT):
            config.write_text(ANY_PORT + config.read_text())
        flags = ["--port", 0] if command == "serve" else []
        self.server = Server(self.env["STOKER_STATE_DIR"], command, *flags, *arguments, env=self.env, cwd=self.cwd)
        self.settle()
        return self.server.log()

    def run(self, line):
        if self.server:
            line = line.replace("localhost:8000", self.server.url.removeprefix("http://"))
        command = ["bash", "-e", "-o", "pipefail", "-c", re.sub(r"\bPID\b", lambda _: self.pid, line)]
        options = {"cwd": self.cwd, "env": os.environ | self.env, "timeout": PATIENCE_S, "text": True}
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False, **options)
        assert (result.returncode != 0) == line.endswith("# fails"), f"{line}\n{result.stdout}"
        if line.startswith("curl "):
            assert ('"error"' in result.stdout) == line.endswith("# gets an error"), result.stdout
        if line.startswith("stoker shutdown"):
            self.close()
        elif line.startswith("kill "):
            wait_for(lambda: int(self.pid) in [each["pid"] for each in self.server.events("death")], "the death")
        if self.server:
            self.settle()
        return result.stdout

    def settle(self):
        """A person types more slowly than workers start."""
        wait_for(lambda: all(map(is_settled, self.server.ask("status")["workers"])), "the workers to settle")

    def close(self):
        if server := self.server:
            self.server = None
            server.close()
