# The kinds of host that the sites have.
schema: evenkeel/Node/v1
metadata:
  schema: metadata/Document/v1
  name: controller
  labels: {profile: controller}
  storagePolicy: cleartext
  layeringDefinition: {layer: base, abstract: true}
data:
  role: controller
---
schema: evenkeel/Node/v1
metadata:
  schema: metadata/Document/v1
  name: worker
  labels: {profile: worker}
  storagePolicy: cleartext
  layeringDefinition: {layer: base, abstract: true}
data:
  role: worker
  labels: {example.com/pool: general}
