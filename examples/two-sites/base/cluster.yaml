# What every site's cluster starts from.
schema: evenkeel/Cluster/v1
metadata:
  schema: metadata/Document/v1
  name: base
  labels: {profile: base}
  storagePolicy: cleartext
  layeringDefinition: {layer: base, abstract: true}
data:
  components:
    kubelet:
      args: {max-pods: 200}
    kube-apiserver:
      args: {event-ttl: 4h}
  etcd: {auxiliariesUntil: 3}
