# A small site: smaller hosts, and one controller, so no auxiliary members.
schema: evenkeel/Cluster/v1
metadata:
  schema: metadata/Document/v1
  name: south
  storagePolicy: cleartext
  layeringDefinition:
    layer: site
    parentSelector: {profile: base}
    actions: [{method: merge, path: .}, {method: delete, path: .etcd}]
data:
  name: south
  components:
    kubelet:
      args: {max-pods: 60}
