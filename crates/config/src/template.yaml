# Every field is optional. The values that are set are the defaults, and the commented ones are examples.
# Check this file with `evenkeel config validate -c FILE`, and use it with `evenkeel up -c FILE`.
apiVersion: evenkeel/v1
kind: Cluster
name: evenkeel
#kubernetes:
#  version: 1.36                   # its newest patch; or name a release
#api:
#  extraNames: [k8s.example.com]   # further names and addresses for the API server's certificate
network:
  provider: vxlan                  # or none: bring your own CNI
  podCIDRs: [10.244.0.0/16]        # dual-stack: [10.244.0.0/16, "fd00:244::/56"]
  serviceCIDRs: [10.96.0.0/12]     # dual-stack: [10.96.0.0/12, "fd00:96::/112"]
#  nodeCIDRMaskSizes: [24]         # the size of a node's subnet in each pod range
  clusterDomain: cluster.local     # once the cluster exists, this cannot change, and ranges can only be added
  policy: true                     # enforce NetworkPolicies
  vxlan:
    vni: 1
    port: 8472
    directRouting: false           # true: no tunnel between nodes on one segment
certificates:
  lifetime: 8760h
#  authorities:                    # your own root or intermediate, given when the cluster is created
#    kubernetes: {certificateFile: ca.crt, keyFile: ca.key}
#etcd:
#  auxiliariesUntil: 3              # two more voters on the first host, until three controllers vote
#  datastores:
#    events: {clientPort: 2479, peerPort: 2480, kubernetesEvents: true}
#components:
#  kube-apiserver:
#    args:
#      --event-ttl: 2h             # null removes one of the defaults; a list repeats the flag
#  kubelet:
#    config:                       # merged into the component's own config file
#      maxPods: 200
#registries:
#  docker.io:
#    mirrors: [https://mirror.example.com]
#addons:                           # Helm charts and manifests; coredns and local-storage are built in
#  coredns:
#    values: {upstreams: [192.0.2.53]}
#  local-storage: {enabled: false}
#  shop:
#    repository: https://charts.example.com   # or chartFrom or manifestsFrom, with a local directory
#    chart: shop
#    version: 1.2.3
#    namespace: shop
#    values: {replicas: 2}
#    dependsOn: [coredns]
#host:
#  files:
#    /etc/example/motd: {content: Managed by evenkeel, mode: "0644"}
#tools:
#  install: {kubectl: {}, helm: {}}   # in /usr/local/bin, with their credentials set
#---
#apiVersion: evenkeel/v1
#kind: Node
#name: node-1
#address: 192.0.2.10               # in a dual-stack cluster, `secondaryAddress` gives the other
#labels:
#  topology.kubernetes.io/zone: rack-1
