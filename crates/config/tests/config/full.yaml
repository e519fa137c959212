apiVersion: evenkeel/v1
kind: Cluster
name: edge-7
kubernetes: {version: v1.34.3}
api:
  extraNames: [k8s.example.com, "*.k8s.example.com", 192.0.2.1]
network:
  provider: none
  podCIDRs: [10.32.0.0/14]
  nodeCIDRMaskSizes: [23]
  serviceCIDRs: [10.43.0.0/16]
  clusterDomain: edge.internal
components:
  kubelet:
    args: {--max-pods: 200, --v: null}
    config:
      evictionHard: {memory.available: 200Mi, nodefs.available: null}
      memoryThrottlingFactor: 0.8
    env:
      GOGC: 40
      HTTPS_PROXY: http://proxy:hunter3@proxy.example.com:3128
  kube-apiserver:
    args:
      --tls-sni-cert-key: ["/a.crt,/a.key", "/b.crt,/b.key"]
    config:
      event-ttl: 2h
      auditPolicy:
        rules: [{level: Metadata}]
etcd:
  auxiliariesUntil: 3
  repair: {checkEvery: 5s}
  datastores:
    calico: {clientPort: 6666, peerPort: 6667, service: {address: 10.43.0.11}, args: {--heartbeat-interval: 250}}
    events: {clientPort: 2479, peerPort: 2480, kubernetesEvents: true, env: {GOGC: 50}}
certificates: {lifetime: 90d}
assets:
  source: upstream
  mirror: https://mirror.example.com/files
  programs:
    kubelet:
      url: https://builds.example.com/kubelet
      sha256: 1234567890123456789012345678901234567890123456789012345678901234
      version: 1.34.1
registries:
  docker.io:
    mirrors: ["https://registry.example.com:5000"]
  registry.example.com:5000:
    caFile: ca.pem
    certificateFile: ca.pem
    keyFile: key.pem
    username: puller
    passwordFile: password
  192.0.2.5:5000: {plainHttp: true}
---
apiVersion: evenkeel/v1
kind: Node
name: node-1
address: 192.0.2.10
labels: {example.com/rack: 07, node-role.kubernetes.io/edge: ""}
taints:
  - {key: dedicated, value: db, effect: NoSchedule}
components:
  etcd:
    args: {--quota-backend-bytes: 8589934592}
paths: {state: /srv/evenkeel, etcd: /mnt/fast/etcd}
