apiVersion: evenkeel/v1
kind: Cluster
name: edge
network:
  podCIDRs: [172.20.0.0/16]
  nodeCIDRMaskSizes: [25]
  serviceCIDRs: [172.21.0.0/20]
  clusterDomain: edge.test
components:
  etcd:
    args:
      --listen-client-urls: https://10.77.0.1:3379
      --advertise-client-urls: https://10.77.0.1:3379
      --listen-peer-urls: https://10.77.0.1:3380
      --initial-advertise-peer-urls: https://10.77.0.1:3380
    env: {GOGC: 41}
  kube-apiserver:
    args: {--secure-port: 7443, --profiling: null}
    config: {event-ttl: 2h}
  kube-controller-manager:
    config: {secure-port: 11257}
  kube-scheduler:
    args: {--secure-port: 11259}
    config: {percentageOfNodesToScore: 50}
  kubelet:
    args: {--healthz-port: 11248}
    config: {port: 11250}
  kube-proxy:
    config: {healthzBindAddress: "127.0.0.1:11256", metricsBindAddress: "127.0.0.1:11249"}
  containerd:
    config: {debug: {level: warn}}
---
apiVersion: evenkeel/v1
kind: Node
name: edge-1
interface: eth0
labels: {node-role.kubernetes.io/edge: ""}
taints: [{key: dedicated, value: edge, effect: NoSchedule}]
paths: {state: /srv/evenkeel, etcd: /mnt/fast/etcd}
