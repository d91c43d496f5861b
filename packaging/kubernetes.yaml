# This gives every host of a cluster emulated cards, as the resource vpc.amazonaws.com/efa. docs/kubernetes.md
# says how to load the image and to make the Secret.
apiVersion: v1
kind: Namespace
metadata:
  name: softefa
  labels:
    # The DaemonSet mounts directories of the host, as every device plugin does.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata: {name: softefa, namespace: softefa}
data:
  instance: p5en.48xlarge
  capacity: "128"
  softefa.toml: |
    faults = []
---
# The hubs find each other through this name, which has an address for each.
apiVersion: v1
kind: Service
metadata: {name: hubs, namespace: softefa}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: softefa}
  ports: [{name: links, port: 7471}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: softefa, namespace: softefa}
spec:
  selector:
    matchLabels: {app: softefa}
  template:
    metadata:
      labels: {app: softefa}
    spec:
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      tolerations: [{operator: Exists}]
      containers:
        - name: hub
          image: &image localhost/softefa:0.1.0
          args:
            - serve
            - --listen=0.0.0.0:7471
            - --peer=hubs.softefa.svc:7471
            - --key-file=/run/softefa/secret/key
            - --config=/run/softefa/config/softefa.toml
          env:
            - &fabric {name: SOFTEFA_FABRIC, value: /var/lib/softefa/fabric}
          readinessProbe:
            exec: {command: [softefa, fault, list]}
            timeoutSeconds: 10
          securityContext: &confined
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            # The plugin gives the kubelet paths in here, so this has the same path as on the host.
            - &state {name: state, mountPath: /var/lib/softefa}
            - {name: secret, mountPath: /run/softefa/secret}
            - {name: config, mountPath: /run/softefa/config}
        - name: plugin
          image: *image
          args: [device-plugin, --mount, --instance=$(INSTANCE), --capacity=$(CAPACITY)]
          env:
            - *fabric
            - {name: INSTANCE, valueFrom: {configMapKeyRef: {name: softefa, key: instance}}}
            - {name: CAPACITY, valueFrom: {configMapKeyRef: {name: softefa, key: capacity}}}
          securityContext: *confined
          volumeMounts:
            - *state
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources}
      volumes:
        - {name: state, hostPath: {path: /var/lib/softefa, type: DirectoryOrCreate}}
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
        - {name: pod-resources, hostPath: {path: /var/lib/kubelet/pod-resources}}
        - {name: secret, secret: {secretName: softefa}}
        - {name: config, configMap: {name: softefa}}
