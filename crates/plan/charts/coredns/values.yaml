# evenkeel sets these from the cluster.
image: ""
imagePullPolicy: Never
clusterIP: ""
clusterDomain: cluster.local
resolvers: []
relays: []
usesNodesResolvers: false
clusterTolerations: []

# null: it follows the number of nodes.
replicas: null
# Where other names are asked for. Empty: at the resolvers of the longest-serving controller.
upstreams: []
# The name in the certificates of the `tls://` upstreams. Empty: they must name their addresses.
tlsServerName: ""
# From a zone to its servers.
stubZones: {}
# From a name to its address.
hosts: {}
# Corefile lines within the main server block, and further server blocks.
extraPlugins: ""
extraServers: ""
tolerations: []
nodeSelector: {}
resources:
  requests: {cpu: 100m, memory: 70Mi}
