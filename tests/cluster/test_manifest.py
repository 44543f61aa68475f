"""The image and packaging/kubernetes.yaml under a kubelet, on a node that has no GPU to spare."""

import base64
import json

import pytest
import yaml
from cluster.guide import follow
from cluster.kubernetes import Cluster
from cluster.load import Load, client_of, complete
from cluster.machine import wait_for
from support.models import seeded_model
from support.paths import ROOT, SMOLLM

pytestmark = pytest.mark.timeout(3600)

VOLUME = {
    "apiVersion": "v1",
    "kind": "PersistentVolume",
    "metadata": {"name": "shared"},
    "spec": {"accessModes": ["ReadWriteMany"], "capacity": {"storage": "100Gi"}, "hostPath": {"path": "/srv/shared"}},
}


def manifest():
    """The shipped objects by their kind. The model, its cache, and a pod's CPUs and memory are smaller. The order of
    the routes is fixed, because so small a model may start cold faster than it is restored."""
    text = (ROOT / "packaging/kubernetes.yaml").read_text().replace(SMOLLM, "/shared/tiny")
    objects = {each["kind"]: each for each in yaml.safe_load_all(text)}
    objects["ConfigMap"]["data"]["stoker.toml"] += 'kv_cache = "16MiB"\nrecovery = ["standby", "snapshot"]\n'
    (container,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    container["resources"]["requests"] = {"cpu": "400m", "memory": "512Mi"}
    return objects


class Deployment:
    def __init__(self, cluster):
        self.cluster = cluster
        self.key = base64.b64decode(cluster.get("secret", "stoker")["data"]["api-key"]).decode()
        self.url = cluster.machine.url_of(cluster.get("service", "stoker")["spec"]["clusterIP"] + ":8000")

    def restarts(self):
        """Of each pod, by its name."""
        pods = self.cluster.get("pods")["items"]
        return {pod["metadata"]["name"]: pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods}

    def exec(self, pod, *command):
        return self.cluster.kubectl("exec", pod, "--", *command)

    def worker(self, pod):
        return json.loads(self.exec(pod, "stoker", "status", "--json"))["workers"][0]

    def settle(self):
        """Waits until only the wanted pods are left, each with its standby. Returns their workers."""
        self.cluster.kubectl("rollout", "status", "deploy/stoker", "--timeout=25m")
        wait_for(lambda: len(self.cluster.get("pods")["items"]) == 2, "the old pods to end")

        def settled(pod):
            worker = self.worker(pod)
            return [each["state"] for each in worker["instances"]] == ["ready", "ready"] and worker

        return {pod: wait_for(lambda pod=pod: settled(pod), f"the standby of {pod}") for pod in self.restarts()}


@pytest.fixture(scope="module")
def cluster(machine):
    cluster = Cluster(machine)
    yield cluster
    logs = machine.sh("tail --lines=+1 /var/log/containers/*", check=False).stdout
    (machine.folder / "pods.log").write_text(cluster.kubectl("events") + logs)


@pytest.fixture(scope="module")
def deployment(machine, cluster):
    machine.copy_folder(seeded_model(), "/srv/shared/tiny")
    cluster.offer_gpus(2)
    cluster.apply(VOLUME)
    (machine.scratch / "packaging").mkdir()
    (machine.scratch / "packaging/kubernetes.yaml").write_text(yaml.safe_dump_all(manifest().values()))
    follow("Deploy to Kubernetes", cluster.sh)
    return Deployment(cluster)


def test_one_pod_warms_up_and_the_other_restores_its_snapshot(deployment):
    workers = deployment.settle()
    starts = [worker["last_recovery"] for worker in workers.values()]
    assert sorted(start["route"] for start in starts) == ["cold", "snapshot"], starts
    (snapshot,) = {worker["snapshot"] for worker in workers.values()}
    assert snapshot in [start["snapshot"] for start in starts if start["route"] == "snapshot"]

    answers = set()
    for pod in deployment.cluster.get("pods")["items"]:
        url = deployment.cluster.machine.url_of(pod["status"]["podIP"] + ":8000")
        with client_of(url, deployment.key) as client, client_of(url) as stranger:
            answers.add(complete(client))
            assert stranger.get("/v1/models").status_code == 401
    assert len(answers) == 1


@pytest.mark.parametrize(("roles", "route"), [(["active"], "standby"), (["standby", "active"], "snapshot")])
def test_a_killed_worker_costs_no_request_and_no_restart(deployment, roles, route):
    workers, restarts = deployment.settle(), deployment.restarts()
    with Load(deployment.url, deployment.key):
        for pod, worker in workers.items():
            pids = {each["role"]: str(each["pid"]) for each in worker["instances"]}
            deployment.exec(pod, "sh", "-c", "kill -9 " + " ".join(pids[role] for role in roles))
        after = deployment.settle()
    for pod, worker in after.items():
        assert worker["deaths"] == workers[pod]["deaths"] + len(roles)
        assert worker["last_recovery"]["route"] == route
    assert deployment.restarts() == restarts


def test_a_rolling_update_drops_no_request(deployment):
    before = deployment.settle()
    with Load(deployment.url, deployment.key):
        follow("Update the pods", deployment.cluster.sh)
        after = deployment.settle()
    assert not before.keys() & after.keys()
    assert {worker["snapshot"] for worker in after.values()} == {worker["snapshot"] for worker in before.values()}
    assert [worker["last_recovery"]["route"] for worker in after.values()] == ["snapshot", "snapshot"]


def test_a_reload_applies_a_changed_config_map(deployment):
    pod, *_ = deployment.settle()
    config_map = manifest()["ConfigMap"]
    config_map["data"]["stoker.toml"] += "max_context = 512\n"
    deployment.cluster.apply(config_map)
    wait_for(lambda: "max_context" in deployment.exec(pod, "cat", "/etc/stoker/stoker.toml"), "the kubelet's sync")
    with Load(deployment.url, deployment.key):
        assert json.loads(deployment.exec(pod, "stoker", "reload", "--json"))["changed"] == ["chat"]
