# The scrape job must be named openshell, or begin so.
groups:
  - name: openshell
    rules:
      - alert: OpenshellDown
        expr: up{job=~"openshell.*"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer. If it is an agent, its sandboxes have no network."
      - alert: OpenshellDatabaseDown
        expr: openshell_gateway_database_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The gateway {{ $labels.instance }} cannot write to its database, so nothing can be approved or revoked."
      - alert: OpenshellAgentCutOff
        expr: openshell_gateway_link_up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reach its gateway. It keeps its last policy, and misses revokes."
      - alert: OpenshellAttachmentNotInForce
        expr: openshell_attachment_in_force == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.cgroup }} on {{ $labels.instance }} is not confined, or has no network. See: openshell status"
      - alert: OpenshellPolicyNotLoaded
        # increase() does not see a failure before the first scrape of its sandbox.
        expr: increase(openshell_policy_reload_failures_total[15m]) > 0 or (openshell_policy_reload_failures_total > 0 unless openshell_policy_reload_failures_total offset 15m)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} could not load a revision of {{ $labels.sandbox }}, and keeps the one before."
      - alert: OpenshellCallsFail
        expr: sum by (instance) (rate(openshell_gateway_calls_total{code=~"Internal|Unknown|Aborted"}[5m])) / sum by (instance) (rate(openshell_gateway_calls_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.instance }} fail."
      - alert: OpenshellCallersRefused
        expr: sum by (instance) (rate(openshell_gateway_calls_total{code=~"Unauthenticated|PermissionDenied"}[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps refusing a caller. A token may have expired."
      - alert: OpenshellPushesSlow
        expr: histogram_quantile(0.95, sum by (le) (rate(openshell_policy_push_seconds_bucket[10m]))) > 2
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Decisions take {{ $value | humanizeDuration }} to reach their agents."
      - alert: OpenshellShedding
        expr: rate(openshell_shed_events_total{kind!="log_line"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.sandbox }} on {{ $labels.instance }} is past the limit for {{ $labels.kind }}."
      - alert: OpenshellReviewBacklog
        expr: max by (sandbox) (openshell_pending_chunks) > 0
        for: 1d
        labels: { severity: info }
        annotations:
          summary: "Proposals have waited for a day. See: openshell rule get {{ $labels.sandbox }}"
