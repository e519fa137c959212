# The base, with an add-on that gets a certificate from the catalogue.
schema: evenkeel/Cluster/v1
metadata:
  schema: metadata/Document/v1
  name: north
  storagePolicy: cleartext
  layeringDefinition: {layer: site, parentSelector: {profile: base}, actions: [{method: merge, path: .}]}
  substitutions:
  - src: {schema: deckhand/Certificate/v1, name: ingress, path: .}
    dest: {path: .addons.ingress-tls.values.certificate}
  - src: {schema: deckhand/CertificateKey/v1, name: ingress, path: .}
    dest: {path: .addons.ingress-tls.values.key}
data:
  name: north
  addons:
    ingress-tls: {chartFrom: tls-secret, namespace: ingress}
---
schema: evenkeel/Catalogue/v1
metadata: {schema: metadata/Document/v1, name: north, storagePolicy: cleartext, layeringDefinition: {layer: site}}
data:
  certificates:
    ingress: {authority: north, names: ["*.north.example.com"]}
