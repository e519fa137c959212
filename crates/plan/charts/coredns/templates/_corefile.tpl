{{/* It uses only what every CoreDNS from 1.8 on accepts. With nowhere to forward to, forwarding would loop. */}}
{{- define "corefile" -}}
{{- $direct := or .Values.upstreams .Values.resolvers -}}
{{- $forwards := or $direct .Values.relays -}}
.:53 {
    errors
    health {
        lameduck 5s
    }
    ready
    prometheus :9153
    {{- with .Values.hosts }}
    hosts /dev/null {
        {{- range $name, $address := . }}
        {{ $address }} {{ $name }}
        {{- end }}
        fallthrough
    }
    {{- end }}
    kubernetes {{ .Values.clusterDomain }} in-addr.arpa ip6.arpa {
        pods insecure
        ttl 30
        {{- if $forwards }}
        fallthrough in-addr.arpa ip6.arpa
        {{- end }}
    }
    {{- if $direct }}
    forward . {{ .Values.upstreams | default (list "/etc/resolv.conf") | join " " }}
    {{- with .Values.tlsServerName }} {
        tls_servername {{ . }}
    }
    {{- end }}
    {{- /* The host asks its resolvers in their order too, and they may not all know the same names. */}}
    {{- if and (not .Values.upstreams) (gt (len .Values.resolvers) 1) }} {
        policy sequential
    }
    {{- end }}
    loop
    {{- else if .Values.relays }}
    {{- /* No `loop`: the relay ends one by itself, and the cluster's own names then still resolve. */}}
    forward . {{ join " " .Values.relays }} {
        policy sequential
    }
    {{- end }}
    cache 30
    loadbalance
    {{- with .Values.extraPlugins }}
    {{- trim . | nindent 4 }}
    {{- end }}
}
{{- range $zone, $servers := .Values.stubZones }}
{{ $zone }}:53 {
    errors
    cache 30
    forward . {{ join " " $servers }}
}
{{- end }}
{{- with .Values.extraServers }}
{{ trim . }}
{{- end }}
{{- end }}
