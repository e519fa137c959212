{{- if not (isAbs .Values.folder) }}{{ fail "folder must be an absolute path" }}{{ end }}
{{- if not (has .Values.reclaimPolicy (list "Delete" "Retain")) }}{{ fail "reclaimPolicy must be Delete or Retain" }}{{ end }}
{{- if not (kindIs "bool" .Values.enforceSize) }}{{ fail "enforceSize must be true or false" }}{{ end }}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote .Values.className }}
  # A class's own fields can never change, and these can.
  annotations:
    storageclass.kubernetes.io/is-default-class: {{ quote .Values.isDefault }}
    evenkeel/folder: {{ quote .Values.folder }}
    evenkeel/reclaim-policy: {{ .Values.reclaimPolicy }}
    evenkeel/enforce-size: {{ quote .Values.enforceSize }}
provisioner: evenkeel/local
allowVolumeExpansion: true
volumeBindingMode: WaitForFirstConsumer
