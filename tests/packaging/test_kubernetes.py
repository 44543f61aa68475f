"""packaging/kubernetes.yaml and the Dockerfile, as far as they can be tried with no cluster and no Docker engine."""

import json
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import tomllib
import yaml
from support.models import seeded_model
from support.paths import ROOT, SMOLLM
from support.server import Server, stoker, wait_for

kubernetes_validate = pytest.importorskip("kubernetes_validate")

MANIFEST = (ROOT / "packaging/kubernetes.yaml").read_text()
DOCKERFILE = ROOT / "packaging/Dockerfile"
OBJECTS = {each["kind"]: each for each in yaml.safe_load_all(MANIFEST)}
POD = OBJECTS["Deployment"]["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
CONFIG = OBJECTS["ConfigMap"]["data"]["stoker.toml"]
KEY = "a-key"

# What CRI-O gives every container. containerd and Docker give these and more.
DEFAULT_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE"]
DEFAULT_CAPABILITIES += ["SETGID", "SETPCAP", "SETUID"]
ADDED_CAPABILITIES = CONTAINER["securityContext"]["capabilities"]["add"]
LIKE_A_RUNTIME = 'mount --bind -o ro /proc/sys /proc/sys && exec "$@"'


def validate(text, version):
    for each in yaml.safe_load_all(text):
        assert kubernetes_validate.validate(each, version, strict=True) == version


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_the_manifest_fits_the_schema(version):
    validate(MANIFEST, version)


@pytest.mark.parametrize(
    ("right", "wrong"), [("livenessProbe", "livelinessProbe"), ("replicas: 2", "replicas: II"), ("claimName", "name")]
)
def test_the_schema_refuses_a_slip(right, wrong):
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(MANIFEST.replace(right, wrong), "1.30")


def test_the_parts_of_the_manifest_agree():
    config = tomllib.loads(CONFIG)
    (port,) = CONTAINER["ports"]
    assert config["listen"] == f"0.0.0.0:{port['containerPort']}"
    assert OBJECTS["Service"]["spec"]["ports"][0]["targetPort"] == port["name"]
    assert OBJECTS["Service"]["spec"]["selector"] == POD["metadata"]["labels"]
    leaving_s = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"] + int(config["drain_timeout"].removesuffix("s"))
    assert POD["spec"]["terminationGracePeriodSeconds"] > leaving_s
    starting_s = CONTAINER["startupProbe"]["periodSeconds"] * CONTAINER["startupProbe"]["failureThreshold"]
    assert OBJECTS["Deployment"]["spec"]["progressDeadlineSeconds"] > starting_s
    assert CONTAINER["image"] == stoker("--version").stdout.strip().replace(" ", ":")
    assert CONTAINER["args"] == json.loads(re.search(r"^CMD (.*)", DOCKERFILE.read_text(), re.MULTILINE)[1])


def project(folder, name, text):
    """Writes a file as the kubelet does: through a link to a folder that each update replaces."""
    version = folder / f"..{len(text)}"
    version.mkdir(parents=True)
    (version / name).write_text(text)
    (folder / "..new").symlink_to(version.name)
    (folder / "..new").rename(folder / "..data")
    if not (folder / name).is_symlink():
        (folder / name).symlink_to(f"..data/{name}")


def under(root, text):
    for mount in CONTAINER["volumeMounts"]:
        text = text.replace(mount["mountPath"], f"{root}{mount['mountPath']}")
    return text


class Pod(Server):
    """The container's command as process 1, with its variables and capabilities, and its volumes under `root`."""

    def __init__(self, root, name, without=None):
        env = {each["name"]: under(root, each["value"]) for each in CONTAINER["env"]}
        env["STOKER_STATE_DIR"] += f"-{name}"
        make_volume(Path(env["STOKER_STATE_DIR"]))
        capabilities = [each for each in DEFAULT_CAPABILITIES + ADDED_CAPABILITIES if each != without]
        wrapper = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", LIKE_A_RUNTIME, "sh"]
        wrapper += ["setpriv", "--inh-caps=-all", "--bounding-set=-all,+" + ",+".join(capabilities).lower()]
        arguments = [under(root, each) for each in CONTAINER["args"]]
        super().__init__(env["STOKER_STATE_DIR"], *arguments, env=env, wrapper=wrapper)

    def _first_status(self):
        status = super()._first_status()
        return status and status | {"pid": psutil.Process(self.process.pid).children()[0].pid}  # as seen from here

    def close(self):
        print(self.log())
        super().close()


def make_volume(folder):
    folder.mkdir(parents=True)
    folder.chmod(0o777)  # as an emptyDir is, and many a provisioned volume


@pytest.fixture
def config(tmp_path):
    """The manifest's config for a tiny model, in place with the other volumes."""
    text = under(tmp_path, CONFIG).replace("0.0.0.0:8000", "127.0.0.1:0").replace(SMOLLM, str(seeded_model()))
    text += 'device = "cpu"\nkv_cache = "16MiB"\n'
    project(tmp_path / "etc/stoker", "stoker.toml", text)
    project(tmp_path / "run/secrets/stoker", "api-key", KEY)
    make_volume(tmp_path / "shared")
    return text


def test_one_pod_warms_up_and_the_next_restores(config, tmp_path):
    stoker("check", "-c", tmp_path / "etc/stoker/stoker.toml", "--state-dir", tmp_path / "unused")
    with closing(Pod(tmp_path, "first")) as first, closing(Pod(tmp_path, "second")) as second:
        for pod in (first, second):
            pod.wait(standby=1)
            for probe in ["startupProbe", "livenessProbe", "readinessProbe"]:
                assert pod.http.get(CONTAINER[probe]["httpGet"]["path"]).status_code == 200
            assert pod.http.get("/v1/models").status_code == 401
            pod.http.headers["Authorization"] = f"Bearer {KEY}"
        assert first.text() == second.text()
    with closing(Pod(tmp_path, "third")) as third:
        third.wait(standby=1)
        assert third.worker()["last_recovery"]["route"] == "snapshot"
        project(tmp_path / "etc/stoker", "stoker.toml", config + "replicas = 2\n")
        assert third.ask("reload")["changed"] == ["chat"]


@pytest.mark.parametrize("capability", ADDED_CAPABILITIES)
def test_each_capability_is_needed_for_snapshots_and_not_for_serving(config, tmp_path, capability):
    with closing(Pod(tmp_path, "lesser", without=capability)) as pod:
        wait_for(lambda: pod.worker()["state"] in ("ready", "failed"), "the start")
        worker = pod.worker()
        assert worker["state"] == "ready"
        if capability != "SYS_PTRACE":  # which it takes to dump a worker that has a `user`, or under Yama
            assert worker["last_recovery"]["snapshot"] is None


def test_the_dockerfile_passes_hadolint():
    hadolint = [Path(sys.executable).with_name("hadolint"), "--no-color", "-"]
    text = DOCKERFILE.read_text()
    subprocess.run(hadolint, input=text, text=True, check=True)
    slip = subprocess.run(hadolint, input=text.replace(" -y ", " "), text=True, capture_output=True, check=False)
    assert slip.returncode == 1 and "DL3014" in slip.stdout
