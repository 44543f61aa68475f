"""A cluster whose one node is the virtual machine. Emulation would leave the node no time beside the control plane, so
that runs on this host, on loopback."""

import json
import os
import time

from cluster.machine import WORK, free_port, run, wait_for

PROGRAMS = WORK / "kubernetes/bin"
NODE = "localhost"  # the API server reaches the kubelet by this name, through a forward


class Cluster:
    def __init__(self, machine):
        self.machine = machine
        self.port = free_port()
        self.certificate, self.config = machine.scratch / "cluster.pem", machine.scratch / "kubeconfig"
        self.env = os.environ | {"PATH": f"{PROGRAMS}:{os.environ['PATH']}", "KUBECONFIG": str(self.config)}
        self.env["KUBECACHEDIR"] = str(machine.scratch / "cache")
        self._write_credentials()
        self._start_control_plane()
        self._start_node()

    def kubectl(self, *arguments, **options):
        return run("kubectl", *arguments, env=self.env, **options).stdout

    def sh(self, line):
        """Runs it on this host, where kubectl knows only this cluster."""
        return run("bash", "-e", "-o", "pipefail", "-c", line, env=self.env, cwd=self.machine.scratch)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output=json"))

    def apply(self, *objects):
        self.kubectl("apply", "--filename=-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def offer_gpus(self, count):
        """The scheduler and the kubelet count these as they would a device plugin's. A pod gets no device."""
        capacity = json.dumps({"status": {"capacity": {"nvidia.com/gpu": str(count)}}})
        self.kubectl("patch", "node", NODE, "--subresource=status", "--patch", capacity)
        wait_for(lambda: self.get("node", NODE)["status"]["allocatable"].get("nvidia.com/gpu") == str(count), "GPUs")

    def _write_credentials(self):
        """One certificate, with its key in the same file, is the authority, each server and each client."""
        pem = str(self.certificate)
        subject = ["-subj", "/O=system:masters/CN=test", "-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"]
        run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", *subject, "-keyout", pem, "-out", pem)
        server = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": pem}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"client-certificate": pem, "client-key": pem}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))

    def _start(self, program, **flags):
        self.machine.beside(PROGRAMS / program, *(f"--{name.replace('_', '-')}={flags[name]}" for name in flags))

    def _start_control_plane(self):
        scratch, pem = self.machine.scratch, self.certificate
        clients, peers = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        self._start(
            "etcd",
            data_dir=scratch / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        files = ["tls_cert", "tls_private_key", "client_ca", "service_account_key", "service_account_signing_key"]
        self._start(
            "kube-apiserver",
            etcd_servers=clients,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=self.port,
            service_cluster_ip_range="10.96.0.0/24",
            service_account_issuer="https://localhost",
            kubelet_preferred_address_types="Hostname",
            kubelet_client_certificate=pem,
            kubelet_client_key=pem,
            **{f"{name}_file": pem for name in files},
        )
        wait_for(lambda: self.kubectl("get", "--raw=/readyz", check=False) == "ok", "the API server")
        common = {"kubeconfig": self.config, "secure_port": 0, "leader_elect": "false"}
        self._start("kube-scheduler", **common)
        self._start(
            "kube-controller-manager", node_monitor_grace_period="15m", flex_volume_plugin_dir=scratch, **common
        )

    def _start_node(self):
        machine, port = self.machine, free_port()
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "port": port,
            "cgroupDriver": "systemd",
            "resolvConf": "",
            "runtimeRequestTimeout": "15m",
            "authentication": {"x509": {"clientCAFile": str(self.certificate)}},
            "tlsCertFile": str(self.certificate),
            "tlsPrivateKeyFile": str(self.certificate),
        }
        machine.write("/etc/kubelet.json", json.dumps(kubelet))
        for file in [self.certificate, self.config]:
            machine.write(file, file.read_text())
        machine.forward("-R", self.port, f"127.0.0.1:{self.port}")
        machine.forward("-L", port, f"127.0.0.1:{port}")
        machine.sh(f"date --set=@{time.time()}")  # or the certificate is not yet valid
        machine.sh("mount --mkdir /dev/vdb /var/lib/containerd && systemctl start containerd")
        common = f"--kubeconfig={self.config} --hostname-override={NODE}"
        machine.sh(f"systemd-run --unit=kubelet kubelet {common} --config=/etc/kubelet.json --node-ip=10.0.2.15")
        wait_for(lambda: self.get("nodes")["items"], "the node")
        machine.sh(f"systemd-run --unit=kube-proxy kube-proxy {common} --conntrack-max-per-core=0")
        self.kubectl("wait", f"node/{NODE}", "--for=condition=Ready", "--timeout=25m")
