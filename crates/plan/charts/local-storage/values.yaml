className: local
isDefault: true
# On each node. It is outside evenkeel's state, so that a reset leaves the data alone.
folder: /var/lib/evenkeel-volumes
reclaimPolicy: Delete
# If false, a new volume is a plain folder that can fill its disk.
enforceSize: true
