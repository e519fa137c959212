apiVersion: evenkeel/v1
kind: Cluster
name: shop
agent: {metricsPort: 9444, logFormat: json}
api:
  extraNames: [k8s.example.com, 192.0.2.100]
certificates: {lifetime: 720h}
network:
  podCIDRs: [10.32.0.0/16]
  clusterDomain: shop.internal
  vxlan: {vni: 7, port: 4789, mtu: 1400}
etcd:
  auxiliariesUntil: 3
  datastores:
    calico:
      clientPort: 6666
      peerPort: 6667
      service: {address: 10.96.0.11}
    events:
      clientPort: 2479
      peerPort: 2480
      kubernetesEvents: true
      args: {--quota-backend-bytes: 4294967296}
components:
  etcd:
    config: {heartbeat-interval: 200}
  kube-apiserver:
    args:
      --profiling: null
      --api-audiences: [one, two]
      --enable-admission-plugins: AlwaysPullImages
      --oidc-ca-file: /etc/example/oidc-ca.pem
    config:
      auditPolicy:
        rules: [{level: Metadata}]
      admission:
        apiVersion: apiserver.config.k8s.io/v1
        kind: AdmissionConfiguration
        plugins:
          - name: PodSecurity
            configuration:
              apiVersion: pod-security.admission.config.k8s.io/v1
              kind: PodSecurityConfiguration
              defaults: {enforce: baseline}
  kube-controller-manager:
    args: {--terminated-pod-gc-threshold: 100}
  kube-scheduler:
    config: {percentageOfNodesToScore: 50}
  kubelet:
    config:
      maxPods: 200
      evictionHard: {memory.available: 500Mi}
  kube-proxy:
    args: {--v: 2}
  containerd:
    env: {HTTPS_PROXY: "http://proxy.example.com:3128"}
registries:
  docker.io:
    mirrors: ["https://registry.example.com:5000"]
  registry.example.com:5000: {username: puller, password: placeholder}
  plain.example.com: {plainHttp: true}
recycler: {image: registry.example.com:5000/helper:1}
addons:
  coredns:
    values: {upstreams: [192.0.2.53]}
host:
  files:
    /etc/example/motd: {content: "Managed by evenkeel\n", mode: "0644"}
    /etc/example/oidc-ca.pem: {content: "<OIDC CA>\n", role: controller}
  staticPods:
    proxy:
      role: worker
      manifest: |
        apiVersion: v1
        kind: Pod
        metadata: {name: proxy, namespace: kube-system}
        spec:
          containers:
            - {name: proxy, image: registry.example.com:5000/proxy:1.0}
tools:
  install: {kubectl: {}, helm: {}, etcdctl: {}, ctr: {}}
---
apiVersion: evenkeel/v1
kind: Node
labels: {topology.kubernetes.io/zone: rack-1}
taints: [{key: dedicated, value: shop, effect: NoSchedule}]
components:
  kubelet:
    config: {maxPods: 50}
