# The disk of the virtual machine: Debian with a kernel, systemd, sshd and what a node of Kubernetes needs.
FROM localhost/base
ARG KEY
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        linux-image-cloud-amd64 systemd-sysv udev dbus openssh-server ca-certificates curl procps python3 \
        containerd containernetworking-plugins iptables iproute2
COPY --from=kubernetes kubelet kube-proxy /usr/local/bin/
COPY files/ /
RUN mkdir -p /root/.ssh \
    && echo "$KEY" >/root/.ssh/authorized_keys \
    && systemctl enable systemd-networkd \
    && systemctl disable containerd
