# Example Prometheus rules. With [metrics] listen = "127.0.0.1:9464", scrape the daemons
# that you run: the milter on 9464, the policy daemon on 9465 and the bridge on 9466.
#
#   scrape_configs:
#     - job_name: postfix-idmx
#       static_configs:
#         - targets: ["127.0.0.1:9464", "127.0.0.1:9465", "127.0.0.1:9466"]

groups:
  - name: postfix-idmx
    rules:
      - alert: IdmxDaemonDown
        expr: up{job="postfix-idmx"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is down, so mail goes by SMTP or waits. Run 'postfix-idmx doctor'."

      - alert: IdmxWiringBroken
        expr: idmx_wiring_fault == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Postfix's wiring for IDMX is incomplete ({{ $labels.part }}). Run 'postfix-idmx doctor'."

      - alert: IdmxLocalErrors
        expr: increase(idmx_local_errors_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Mail is deferred for a fault on this host, such as a full disk.

      - alert: IdmxStateReplaced
        expr: idmx_state_files_replaced_total > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.file }} was damaged or deleted, and replaced. Run 'postfix-idmx doctor'."

      - alert: IdmxBacklog
        expr: idmx_held_deliveries > 100
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} IDMX deliveries are queued. 'postfix-idmx status' tells why."

      - alert: IdmxRequiredMailWaits
        expr: idmx_required_waiting > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Mail for a domain in outbound.require waits, and cannot fall back. 'postfix-idmx status' tells why."

      - alert: IdmxFallsBack
        expr: >
          sum by (instance) (increase(idmx_recipients_total{path="fallback"}[1h])) > 10
          + sum by (instance) (increase(idmx_recipients_total{path=~"direct|transport"}[1h]))
        labels: {severity: warning}
        annotations:
          summary: Most mail for IDMX domains goes by SMTP. Is the signing key in DNS?

      - alert: IdmxBridgeRefusesMail
        expr: >
          rate(idmx_bridge_requests_total{result=~"postfix_unavailable|storage_unavailable|busy|internal_error|store_full|proxy_required"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The bridge tells senders to try later: {{ $labels.result }}."

      - alert: IdmxBridgeStoreDown
        expr: idmx_bridge_store_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The bridge cannot keep idempotency records, so it takes no mail.

      - alert: IdmxBridgeStoreFills
        expr: idmx_bridge_store_fill_ratio > 0.7
        labels: {severity: warning}
        annotations:
          summary: The bridge's store is filling up. Raise inbound.store_mib before it refuses mail.

      - alert: IdmxCertificateExpires
        expr: idmx_bridge_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: The certificate that the bridge serves expires within two weeks.
