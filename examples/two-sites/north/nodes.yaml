schema: evenkeel/Node/v1
metadata:
  schema: metadata/Document/v1
  name: north-1
  storagePolicy: cleartext
  layeringDefinition: {layer: site, parentSelector: {profile: controller}, actions: [{method: merge, path: .}]}
data: {address: 192.0.2.11}
---
schema: evenkeel/Node/v1
metadata:
  schema: metadata/Document/v1
  name: north-2
  storagePolicy: cleartext
  layeringDefinition: {layer: site, parentSelector: {profile: controller}, actions: [{method: merge, path: .}]}
data: {address: 192.0.2.12}
---
schema: evenkeel/Node/v1
metadata:
  schema: metadata/Document/v1
  name: north-3
  storagePolicy: cleartext
  layeringDefinition: {layer: site, parentSelector: {profile: controller}, actions: [{method: merge, path: .}]}
data: {address: 192.0.2.13}
---
schema: evenkeel/Node/v1
metadata:
  schema: metadata/Document/v1
  name: north-4
  storagePolicy: cleartext
  layeringDefinition: {layer: site, parentSelector: {profile: worker}, actions: [{method: merge, path: .}]}
data: {address: 192.0.2.21}
