# Alerting rules for Prometheus. They expect the scrape job to be called evenkeel.
groups:
  - name: evenkeel
    rules:
      - alert: EvenkeelAgentDown
        expr: up{job="evenkeel"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer, so nothing there is repaired."
      - alert: EvenkeelNodeNotConverged
        expr: evenkeel_node_healthy == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not healthy. Run `evenkeel doctor`."
      - alert: EvenkeelComponentRestarting
        expr: increase(evenkeel_component_restarts_total[30m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.component }} on {{ $labels.instance }} keeps restarting."
      - alert: EvenkeelAddonNotReady
        expr: evenkeel_addon_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The add-on {{ $labels.addon }} is not ready. `evenkeel status` says why."
      - alert: EvenkeelEtcdNeedsOperator
        expr: evenkeel_etcd_needs_operator == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.member }} on {{ $labels.instance }} cannot be repaired. `evenkeel status` names the way out."
      - alert: EvenkeelEtcdRebuilt
        expr: time() - evenkeel_etcd_last_rebuild_timestamp_seconds < 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.member }} on {{ $labels.instance }} was rebuilt. Check that host's disk."
      - alert: EvenkeelCertificateNotRenewed
        expr: time() > (evenkeel_certificate_renewal_timestamp_seconds + evenkeel_certificate_expiry_timestamp_seconds) / 2
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.certificate }} on {{ $labels.instance }} is overdue for renewal."
      - alert: EvenkeelAuthorityExpires
        expr: time() > evenkeel_certificate_warning_timestamp_seconds
        labels: {severity: warning}
        annotations:
          summary: "The CA {{ $labels.certificate }} nears its end. `evenkeel certs list` says when, and what to do."
      - alert: EvenkeelBackupsStale
        expr: time() - evenkeel_last_backup_timestamp_seconds > 2 * evenkeel_backup_interval_seconds
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has missed two backups. `evenkeel status` there says why."
