# Stoker on Kubernetes 1.30 or later. docs/guides/systemd-kubernetes.md says what to create and change first.
apiVersion: v1
kind: ConfigMap
metadata:
  name: stoker
data:
  stoker.toml: |
    listen = "0.0.0.0:8000"
    api_key_file = "/run/secrets/stoker/api-key"
    log_format = "json"
    drain_timeout = "60s"

    [workers.chat]
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    standby = 1
---
# Snapshots and models. One pod downloads and warms up, and those that follow restore.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: stoker-shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stoker
spec:
  # One serves while the other is replaced. With a single GPU set 1: an update then leaves a gap.
  replicas: 2
  # More than the startup probe allows.
  progressDeadlineSeconds: 1500
  # An old pod gives up its GPU first. By default it would wait for a new pod, which waits for a GPU.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stoker
    spec:
      # More than preStop and drain_timeout together.
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: stoker
          image: stoker:0.1.0
          args: [run, --config, /etc/stoker/stoker.toml]
          env:
            # A state folder has one supervisor, so it stays with the pod.
            - {name: STOKER_STATE_DIR, value: /var/lib/stoker}
            # Below the volume's root, so that Stoker creates it, owner-only. Set no fsGroup: it would open the store
            # to the group, and Stoker refuses a store that others can write to.
            - {name: STOKER_SNAPSHOT_DIR, value: /shared/snapshots}
            - {name: HF_HOME, value: /shared/models}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          # For CRIU and the namespaces in which it works. Without this block only the snapshot route is lost.
          # `privileged` would do too, but it shows the pod every GPU of the node.
          securityContext:
            runAsUser: 0
            capabilities:
              add: [NET_ADMIN, SYS_ADMIN, SYS_CHROOT, SYS_PTRACE, SYS_TIME]
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
          # 20 minutes for a download and a first start.
          startupProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 1
            failureThreshold: 1200
          # The supervisor alone. A worker's death is Stoker's to mend, and a new pod would lose the regions.
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          # Requests wait through a short recovery, so only a long one takes the pod out of the service.
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            failureThreshold: 3
          lifecycle:
            # Requests still arrive until every node has heard that the pod is leaving.
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            - {name: config, mountPath: /etc/stoker, readOnly: true}
            - {name: secret, mountPath: /run/secrets/stoker, readOnly: true}
            - {name: state, mountPath: /var/lib/stoker}
            - {name: shared, mountPath: /shared}
      volumes:
        - name: config
          configMap: {name: stoker}
        - name: secret
          secret: {secretName: stoker}
        - name: state
          emptyDir: {}
        - name: shared
          persistentVolumeClaim: {claimName: stoker-shared}
---
apiVersion: v1
kind: Service
metadata:
  name: stoker
spec:
  selector:
    app.kubernetes.io/name: stoker
  ports:
    - {name: http, port: 8000, targetPort: http}
