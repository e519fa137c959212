apiVersion: v1
kind: ServiceAccount
metadata: {name: coredns}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "system:coredns"}
rules:
  - {apiGroups: [""], resources: [endpoints, namespaces, pods, services], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "system:coredns"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:coredns"}
subjects:
  - {kind: ServiceAccount, name: coredns, namespace: {{ .Release.Namespace }}}
---
{{- $corefile := printf "%s\n" (include "corefile" .) }}
{{- $digest := sha256sum $corefile | trunc 16 }}
{{- /* The built-in image has no CA certificates. Any plugin in the operator's own text may need them. */}}
{{- $needsCAs := or (contains "tls://" $corefile) .Values.extraPlugins .Values.extraServers }}
apiVersion: v1
kind: ConfigMap
metadata: {name: coredns}
data:
  Corefile: {{ toJson $corefile }}
---
apiVersion: v1
kind: Service
metadata:
  name: kube-dns
  labels: {k8s-app: kube-dns}
spec:
  clusterIP: {{ quote .Values.clusterIP }}
  selector: {k8s-app: kube-dns}
  ports:
    - {name: dns, port: 53, protocol: UDP}
    - {name: dns-tcp, port: 53, protocol: TCP}
    - {name: metrics, port: 9153, protocol: TCP}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coredns
  labels: {k8s-app: kube-dns}
  {{- if not (kindIs "invalid" .Values.replicas) }}
  annotations: {evenkeel/spread: fixed}
  {{- end }}
spec:
  {{- if not (kindIs "invalid" .Values.replicas) }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  # The old pods serve until new ones do.
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {k8s-app: kube-dns}
  template:
    metadata:
      labels: {k8s-app: kube-dns}
      # A new Corefile is tried by new pods, so that one which CoreDNS refuses fails the upgrade.
      annotations: {evenkeel/corefile: {{ quote $digest }}}
    spec:
      serviceAccountName: coredns
      priorityClassName: system-cluster-critical
      {{- if and .Values.resolvers (not .Values.usesNodesResolvers) }}
      # The node that it lands on may have no resolver that a pod can reach.
      dnsPolicy: None
      dnsConfig: {nameservers: {{ toJson .Values.resolvers }}}
      {{- else }}
      dnsPolicy: Default
      {{- end }}
      tolerations: {{ concat .Values.clusterTolerations .Values.tolerations | toJson }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {k8s-app: kube-dns}
                matchLabelKeys: [pod-template-hash]
      securityContext:
        sysctls:
          - {name: net.ipv4.ip_unprivileged_port_start, value: "53"}
      containers:
        - name: coredns
          image: {{ quote .Values.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: [-conf, /etc/coredns/Corefile]
          ports:
            - {name: dns, containerPort: 53, protocol: UDP}
            - {name: dns-tcp, containerPort: 53, protocol: TCP}
            - {name: metrics, containerPort: 9153, protocol: TCP}
          resources: {{ toJson .Values.resources }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/coredns, readOnly: true}
            {{- if $needsCAs }}
            # CoreDNS reads every file in this directory, so an image of the operator's keeps its own CAs too.
            - {name: host-cas, mountPath: /etc/ssl/certs/host.crt, readOnly: true}
            {{- end }}
          readinessProbe:
            httpGet: {path: /ready, port: 8181}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 10
          livenessProbe:
            httpGet: {path: /health, port: 8080}
            initialDelaySeconds: 60
            timeoutSeconds: 5
            failureThreshold: 5
      volumes:
        - {name: config, configMap: {name: coredns}}
        {{- if $needsCAs }}
        - {name: host-cas, hostPath: {path: /run/evenkeel/ca-certificates.crt, type: File}}
        {{- end }}
