# For `promtool test rules`: the alerts whose expressions are more than a threshold.

rule_files: [../../deploy/alerts.yaml]

tests:
  - interval: 1m
    input_series:
      - series: fanwire_commands_refused_total{instance="a", command="get"}
        values: _x20 1x30
      - series: fanwire_commands_refused_total{instance="a", command="eval"}
        values: 0x40 3x10
      - series: fanwire_commands_refused_total{instance="a", command="latency|latest"}
        values: 0+1x50
      - series: fanwire_upstream_gaps_total{instance="a"}
        values: 0x20 1x30
    alert_rule_test:
      - { eval_time: 15m, alertname: FanwireRefusesCommands }
      - eval_time: 22m
        alertname: FanwireRefusesCommands
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, command: get }
            exp_annotations: { summary: a refuses get; its log names the first client that sent it }
      - { eval_time: 35m, alertname: FanwireRefusesCommands }
      - eval_time: 42m
        alertname: FanwireRefusesCommands
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, command: eval }
            exp_annotations: { summary: a refuses eval; its log names the first client that sent it }
      - { eval_time: 15m, alertname: FanwireGap }
      - eval_time: 22m
        alertname: FanwireGap
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a lost its link, so its subscribers may have missed messages" }
