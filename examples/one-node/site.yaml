# The smallest site: one plain file, with no layers and no secrets.
#
#   evenkeel site deploy examples/one-node
apiVersion: evenkeel/v1
kind: Cluster
name: edge
---
apiVersion: evenkeel/v1
kind: Node
name: edge-1
address: 192.0.2.10
ssh: admin@192.0.2.10
