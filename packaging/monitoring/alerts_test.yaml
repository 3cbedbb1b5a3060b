# For promtool test rules. The instance "good" must raise nothing.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="openshell", instance="bad"}', values: 1x20 0x10 }
      - { series: 'up{job="openshell", instance="good"}', values: 1x29 0 }
      - { series: 'up{job="node", instance="good"}', values: 0x30 }
      - { series: 'openshell_gateway_database_up{instance="bad"}', values: 0x30 }
      - { series: 'openshell_gateway_database_up{instance="good"}', values: 1x30 }
      - { series: 'openshell_gateway_link_up{instance="bad"}', values: 0x30 }
      - { series: 'openshell_gateway_link_up{instance="good"}', values: 1x28 0 0 }
      - { series: 'openshell_attachment_in_force{instance="bad"}', values: 1x20 0x10 }
      - { series: 'openshell_attachment_in_force{instance="good"}', values: 1x29 0 }
      - { series: 'openshell_policy_reload_failures_total{instance="bad"}', values: _x28 1 1 }
      - { series: 'openshell_policy_reload_failures_total{instance="good"}', values: 1x30 }
      - { series: 'openshell_policy_reload_failures_total{instance="good", sandbox="new"}', values: _x28 0 0 }
      - { series: 'openshell_gateway_calls_total{instance="bad", code="Internal"}', values: 0+10x30 }
      - { series: 'openshell_gateway_calls_total{instance="bad", code="Unauthenticated"}', values: 0+10x30 }
      - { series: 'openshell_gateway_calls_total{instance="good", code="Internal"}', values: 0+1x30 }
      - { series: 'openshell_gateway_calls_total{instance="good", code="OK"}', values: 0+100x30 }
      - { series: 'openshell_policy_push_seconds_bucket{le="1"}', values: 0x30 }
      - { series: 'openshell_policy_push_seconds_bucket{le="8"}', values: 0+1x30 }
      - { series: 'openshell_policy_push_seconds_bucket{le="+Inf"}', values: 0+1x30 }
      - { series: 'openshell_shed_events_total{instance="bad", kind="name"}', values: 0+1x30 }
      - { series: 'openshell_shed_events_total{instance="good", kind="log_line"}', values: 0+1x30 }
      - { series: 'openshell_pending_chunks{sandbox="old"}', values: 1x1445 }
      - { series: 'openshell_pending_chunks{sandbox="new"}', values: 0x1000 1x445 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="OpenshellDown", instance="bad"}', value: 1 }
          - { labels: '{alertname="OpenshellDatabaseDown", instance="bad"}', value: 1 }
          - { labels: '{alertname="OpenshellAgentCutOff", instance="bad"}', value: 1 }
          - { labels: '{alertname="OpenshellAttachmentNotInForce", instance="bad"}', value: 1 }
          - { labels: '{alertname="OpenshellPolicyNotLoaded", instance="bad"}', value: 1 }
          - { labels: '{alertname="OpenshellCallsFail", instance="bad"}', value: 1 }
          - { labels: '{alertname="OpenshellCallersRefused", instance="bad"}', value: 1 }
          - { labels: '{alertname="OpenshellPushesSlow"}', value: 1 }
          - { labels: '{alertname="OpenshellShedding", instance="bad"}', value: 1 }
      - expr: count by (alertname, sandbox) (ALERTS{alertstate="firing"})
        eval_time: 1445m
        exp_samples:
          - { labels: '{alertname="OpenshellReviewBacklog", sandbox="old"}', value: 1 }
