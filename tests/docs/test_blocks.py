"""Every code block of the pages for look-up is tried: commands are run, and configs are checked.

The commands of a block run in order, in a folder that looks like a built checkout, beside a supervisor that has the
worker `chat`. To admit a new kind of example, add a line to one of the tables below.
"""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
import tomllib
import yaml
from docs.manual import BLOCKS, ENGINES, Block, commands_to_run
from support.models import seeded_model
from support.paths import BUILD, PATH_WITH_THIS_PYTHON, ROOT, SMOLLM
from support.server import PATIENCE_S, Server, stoker, wait_for, write_config

# What may be run. A line that matches neither this nor manual.py's NOT_RUN fails.
RUN = r"stoker |curl .*(localhost|127\.0\.0\.1):8000|kill -9 PID|tools/make-model |libexec/stoker/stoker-model "

MODEL_FOLDER = r"~/models/[\w.-]+"

# What stands for what, in order. `{}` names are filled in by the Desk.
STAND_INS = {
    rf"\bMODEL\b|{SMOLLM}|{MODEL_FOLDER}": "{model}",
    r"\bNAME\b": "chat",
    r"\bPID\b": "{pid}",
    r"\b7f3a\b": "{snapshot}",
    r"\bcuda:(\d)": r"cpu:\1",
    r"(localhost|127\.0\.0\.1):8000": "{address}",
    r"--port \d+": "",
    r"/etc/stoker/|/dev/shm/": "{folder}/",
    r"/var/lib/stoker\b": "{state}",
    r"(?<=make-model )\S+": "tiny-llama",
    # Benchmarks, made short.
    r"(?<=[a-z])=\d+\b": "=1",
    r"\b1k\b": "64",
    r"\b32k\b": "128",
    r"(?<=bench serve )(\S+)": r"\1 --open-streams 8 --prefix-tokens 256 --long-prompt-tokens 512",
    r"(?<=bench serve )(?!.*--streams)": "--streams 4 ",
    r"--streams 128": "--streams 4",
    r"(?<=bench )(recovery|serve)(?!.*--runs)": r"\1 --runs 1",
}

# Indented blocks that hold no commands, by their first word.
DIAGRAMS = ("clients ", "snapshots/")

# What `stoker check` may find amiss with a sound config on this host.
PROBLEMS_OF_THE_HOST = r"cuda:\d|GPU|no user"

SERVER_PY = """
import http.server, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"choices": [{"text": "three"}]}')
    do_POST = do_GET
http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


class Desk:
    """Where a reader of the manual types."""

    def __init__(self, folder):
        self.folder = folder
        for name, target in {"build": BUILD, "libexec": BUILD / "libexec", "tools": ROOT / "tools"}.items():
            (folder / name).symlink_to(target)
        for name in ["docs", "examples"]:
            shutil.copytree(ROOT / name, folder / name)
        (folder / "server.py").write_text(SERVER_PY)
        chat = {"model": seeded_model(), "device": "cpu:0", "kv_cache": "16MiB", "max_context": 256, "threads": 1}
        config = write_config(folder / "stoker.toml", {"chat": chat}, cpu_devices=["1GiB", "1GiB"])
        self.env = {"HOME": str(folder), "STOKER_STATE_DIR": str(folder / "state"), "HF_HUB_OFFLINE": "1"}
        self.env |= {"PATH": f"{BUILD}/bin:{ENGINES}:{PATH_WITH_THIS_PYTHON}", "no_proxy": "*"}
        self.env |= {"CUDA_VISIBLE_DEVICES": ""}
        self.server = Server(folder / "state", "run", "-c", config, env=self.env)

    def reset(self):
        self.server.cli("start", "chat")

    def filled(self, text):
        values = {
            "model": seeded_model,
            "pid": self.server.wait,
            "snapshot": lambda: self.server.snapshots()[0]["id"][:6],
            "address": lambda: self.server.url.removeprefix("http://"),
            "folder": lambda: self.folder,
            "state": lambda: self.server.state,
        }
        for pattern, stand_in in STAND_INS.items():
            text = re.sub(pattern, stand_in, text)
        return re.sub(rf"\{{({'|'.join(values)})\}}", lambda name: str(values[name[1]]()), text)

    def run(self, *command):
        options = {"cwd": self.folder, "env": os.environ | self.env, "timeout": PATIENCE_S}
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False, **options)
        assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
        return result.stdout

    def type(self, line):
        line = self.filled(line)
        words = shlex.split(line, comments=True)
        if words[:2] in (["stoker", "serve"], ["stoker", "run"]):
            self.serve(words[1], *(["--port", 0] if words[1] == "serve" else []), *words[2:])
        else:
            self.run("bash", "-e", "-o", "pipefail", "-c", line.replace("curl ", "curl --fail-with-body "))

    def serve(self, *arguments):
        state = self.folder / "other-state"
        with closing(Server(state, *arguments, env=self.env | {"STOKER_STATE_DIR": state}, cwd=self.folder)) as own:
            wait_for(lambda: own.worker()["state"] in ("ready", "failed"), "its start")
            assert own.http.get("/health").status_code == 200, own.log()


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("manual"))
    with closing(desk.server):
        yield desk


def try_commands(desk, text):
    if text.startswith(DIAGRAMS):
        return
    desk.reset()
    for line in commands_to_run(text):
        assert re.match(RUN, line), f"add this to RUN or NOT_RUN: {line}"
        desk.type(line)


def try_toml(desk, text):
    keys = tomllib.loads(text)
    if "format" in keys:  # a tuning file, which only a GPU's engine reads
        return
    text = re.sub(MODEL_FOLDER, str(seeded_model()), text)
    (desk.folder / "example.toml").write_text(text if "workers" in keys else f'{text}[workers.chat]\nmodel = "a/b"\n')
    result = stoker("check", "--json", "-c", "example.toml", expect=None, cwd=desk.folder, env=os.environ | desk.env)
    assert result.stdout, result.stderr
    for worker in json.loads(result.stdout)["workers"]:
        assert worker["problem"] is None or re.search(PROBLEMS_OF_THE_HOST, worker["problem"])


def try_python(desk, text):
    ast.parse(text)
    if "import OpenAI" in text:  # the others are fragments of a program
        desk.reset()
        assert desk.run(sys.executable, "-c", desk.filled(text))


def try_c(desk, text):
    head = "#include <stdlib.h>\n#include <stoker.h>\nvoid load(void*);\n"
    (desk.folder / "example.c").write_text(f"{head}void example(size_t size) {{\n{text}}}\n")
    desk.run("cc", "-fsyntax-only", "-Wall", "-Werror", "-I", ROOT / "worker/sdk/c", "example.c")


def try_output(_desk, text):
    assert not re.search(r"^(\$ )?stoker [a-z]", text, re.MULTILINE), "commands belong in a block of `sh`"


TRIALS = {
    "sh": try_commands,
    "toml": try_toml,
    "python": try_python,
    "c": try_c,
    "json": lambda _desk, text: json.loads(text),
    "yaml": lambda _desk, text: yaml.safe_load(text),
    "text": try_output,
}


def try_block(desk, block):
    assert block.language in TRIALS, f"{block.place}: name the block's language, or add it to TRIALS"
    TRIALS[block.language](desk, block.text)


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.place)
def test_block(desk, block):
    try_block(desk, block)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("", "stoker status"),
        ("sh", "frobnicate now"),
        ("sh", "stoker restart nobody"),
        ("sh", "curl localhost:8000/v1/nothing"),
        ("sh", "stoker snapshot export 7f3a - | ssh other-host stoker snapshot import --quickly -"),
        ("toml", '[workers.chat]\nmodel = "a/b"\nstanby = 1\n'),
        ("toml", '[workers.chat]\ncommand = ["no-such-program"]\n'),
    ],
)
def test_a_wrong_or_unknown_block_fails(desk, language, text):
    with pytest.raises(AssertionError):
        try_block(desk, Block("here", language, text))
