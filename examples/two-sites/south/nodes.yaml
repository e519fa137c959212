schema: evenkeel/Node/v1
metadata:
  schema: metadata/Document/v1
  name: south-1
  storagePolicy: cleartext
  layeringDefinition: {layer: site, parentSelector: {profile: controller}, actions: [{method: merge, path: .}]}
data: {address: 198.51.100.11}
---
schema: evenkeel/Node/v1
metadata:
  schema: metadata/Document/v1
  name: south-2
  storagePolicy: cleartext
  layeringDefinition: {layer: site, parentSelector: {profile: worker}, actions: [{method: merge, path: .}]}
data: {address: 198.51.100.21}
