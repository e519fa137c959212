# A cluster that survives the loss of any one host.
#
#   evenkeel site deploy examples/three-controllers
#
# Or with no SSH, from one file for each host:
#
#   evenkeel certs generate examples/three-controllers
#   evenkeel site build examples/three-controllers --output built
apiVersion: evenkeel/v1
kind: Cluster
name: office
api: {extraNames: [k8s.office.example.com]}
---
{apiVersion: evenkeel/v1, kind: Node, name: control-1, address: 192.0.2.11, role: controller}
---
{apiVersion: evenkeel/v1, kind: Node, name: control-2, address: 192.0.2.12, role: controller}
---
{apiVersion: evenkeel/v1, kind: Node, name: control-3, address: 192.0.2.13, role: controller}
---
apiVersion: evenkeel/v1
kind: Node
name: work-1
address: 192.0.2.21
role: worker
labels: {example.com/disk: ssd}
