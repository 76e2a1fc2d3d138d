# Prometheus rules for Slipway. Give each agent of each cluster a `job` of its own.
# The charts pick their groups from this file by name.
groups:
  - name: slipway-server
    rules:
      - alert: SlipwayServerMissing
        expr: max by (job) (max_over_time(slipway_server_streams[1h])) unless on (job) slipway_server_streams
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.job }} can be scraped"
          description: "Without the server, new revisions wait and specs cannot change. This alert ends an hour after the last scrape."
      - alert: SlipwayServerErrors
        expr: |
          sum by (job) (rate(slipway_server_calls_total{code=~"Unavailable|Internal|Unknown"}[5m]))
            / sum by (job) (rate(slipway_server_calls_total[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the calls to {{ $labels.job }} fail"
          description: "Check Postgres and the server's log. New revisions wait while reports cannot be stored."
      - alert: SlipwayNotifierFailing
        expr: max by (cluster, notifier) (slipway_server_notifier_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The Notifier {{ $labels.notifier }} cannot deliver"
          description: "`slipway get notifiers` says why. Its messages wait, up to 1,000 of them."
  - name: slipway-agents
    rules:
      - alert: SlipwayAgentMissing
        expr: max by (job) (max_over_time(slipway_agent_leader[1h])) unless on (job) slipway_agent_leader
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.job }} can be scraped"
          description: "Without a scheduler agent, no pod can be created in a labelled namespace. This alert ends an hour after the last scrape."
      - alert: SlipwayAgentHasNoLeader
        expr: max by (job) (slipway_agent_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.job }} leads"
          description: "Check that it reaches the Kubernetes API, may update its Lease, and has config."
      - alert: SlipwayAgentDisconnected
        expr: slipway_agent_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} on {{ $labels.instance }} does not follow the server"
          description: "It runs on its kept config, and new revisions wait. Check the server and the agent's token."
      - alert: SlipwayAgentViewIsStale
        expr: slipway_agent_watch_silence_seconds > 35
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} on {{ $labels.instance }} does not hear from the Kubernetes API"
          description: "It does nothing destructive meanwhile. Check the API server and what lies between."
      - alert: SlipwayStoreChanged
        expr: max by (job) (slipway_agent_store_changed) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has seen commits that the store lacks"
          description: "After a restore, apply what the backup lacks and run `slipway cluster accept-store`."
      - alert: SlipwayAgentAlerts
        expr: max by (job) (slipway_agent_alerts and on (job, instance) slipway_agent_leader == 1) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} reports {{ $value }} problems"
          description: "`slipway status` lists them."
      - alert: SlipwayReportsDropped
        expr: sum by (job) (increase(slipway_agent_dropped_reports_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} drops reports"
          description: "Its queue for the server is full. Decisions are dropped first."
  - name: slipway-gate
    rules:
      - alert: SlipwayGateUnenforced
        expr: max by (job, gate) (slipway_gate_unenforced_namespaces and on (job, instance) slipway_agent_leader == 1) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The Gate {{ $labels.gate }} cannot hold pods in {{ $value }} namespaces"
          description: "`slipway status` names them. Label each with slipway.dev/gate=enabled."
      - alert: SlipwayPodsRunUnchecked
        expr: max by (job, gate) (slipway_gate_unchecked_pods and on (job, instance) slipway_agent_leader == 1) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods under the Gate {{ $labels.gate }} run without a pass"
          description: "`slipway status` names them."
      - alert: SlipwayRejectedRevisionRuns
        expr: max by (job) (slipway_gate_rejected_revisions_running and on (job, instance) slipway_agent_leader == 1) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} rejected revisions run under {{ $labels.job }}"
          description: "No Gate enforces the check that they were rejected under. `slipway status` names them."
      - alert: SlipwayPostCheckFailed
        expr: max by (job) (slipway_gate_failed_post_checks and on (job, instance) slipway_agent_leader == 1) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} post-checks have failed under {{ $labels.job }}"
          description: "`slipway status` names the revisions. Roll back, or retry or override the check."
      - alert: SlipwayReleaseNotReady
        expr: max by (job) (slipway_gate_unready_releases and on (job, instance) slipway_agent_leader == 1) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} releases under {{ $labels.job }} have not become Ready"
          description: "`slipway status` names their pods."
      - alert: SlipwayCheckMissing
        expr: max by (job) (slipway_gate_missing_checks and on (job, instance) slipway_agent_leader == 1) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} revisions under {{ $labels.job }} name a Check that does not exist"
          description: "`slipway status` names them. Apply the Check, or mend the annotation."
      - alert: SlipwayOwnerUnreadable
        expr: max by (job) (slipway_gate_unreadable_owners and on (job, instance) slipway_agent_leader == 1) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} revisions under {{ $labels.job }} have an owner that cannot be read"
          description: "Checks that it names are not known. Add its API group to the chart's ownerApiGroups."
      - alert: SlipwayGateNamespaceMissing
        expr: max by (job, gate) (slipway_gate_missing_namespaces and on (job, instance) slipway_agent_leader == 1) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The Gate {{ $labels.gate }} names {{ $value }} namespaces that do not exist"
          description: "`slipway status` names them. A misspelt one leaves the real one ungated."
      - alert: SlipwayPodsHeldLong
        expr: max by (job) (slipway_gate_held_pods and on (job, instance) slipway_agent_leader == 1) > 0
        for: 2h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.job }} has been holding pods for two hours without a break"
          description: "`slipway get runs` shows the open and failed checks."
      - alert: SlipwayDeploymentsFailing
        expr: |
          sum by (job) (increase(slipway_gate_deployments_total{outcome="failed"}[1h])) >= 3
          and
          sum by (job) (increase(slipway_gate_deployments_total{outcome="failed"}[1h]))
            / sum by (job) (increase(slipway_gate_deployments_total{outcome!="adopted"}[1h])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Most of the last hour's deployments under {{ $labels.job }} failed a check"
          description: "`slipway get runs` shows whether they share one."
  - name: slipway-autoscaler
    rules:
      - alert: SlipwayPodStuck
        expr: max by (job, pod_namespace, pod_name) (slipway_autoscaler_pod_stuck and on (job, instance) slipway_agent_leader == 1) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod_namespace }}/{{ $labels.pod_name }} has waited over a minute with no node coming"
          description: "`slipway explain pod {{ $labels.pod_name }} -n {{ $labels.pod_namespace }}` says why."
      - alert: SlipwayGroupCannotGrow
        expr: max by (job, group) (slipway_autoscaler_group_condition{condition="cannot_grow"} and on (job, instance) slipway_agent_leader == 1) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The group {{ $labels.group }} is backing off, or cannot grow for another reason"
          description: "`slipway status` says why."
      - alert: SlipwayGroupShortOfNodes
        expr: max by (job, group) (slipway_autoscaler_group_condition{condition="short_of_ready_nodes"} and on (job, instance) slipway_agent_leader == 1) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The group {{ $labels.group }} has instances that are not ready nodes"
          description: "`slipway get nodes {{ $labels.group }}` lists them."
      - alert: SlipwayGroupAtMaximum
        expr: max by (job, group) (slipway_autoscaler_group_condition{condition="at_maximum"} and on (job, instance) slipway_agent_leader == 1) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The group {{ $labels.group }} is at its maximum size"
          description: "Its next pod will get no node. Raise maxSize, or the Auto Scaling group's maximum."
      - alert: SlipwayGroupBackingOff
        expr: sum by (job) (increase(slipway_agent_decisions_total{action="BackOff"}[30m])) > 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} repeatedly fails to add nodes"
          description: "`slipway get decisions --action BackOff` says why."
      - alert: SlipwayDrainsFailing
        expr: sum by (job) (increase(slipway_agent_decisions_total{action="ScaleDownFailed"}[1h])) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} repeatedly fails to remove nodes"
          description: "`slipway get decisions --action ScaleDownFailed` says why."
      - alert: SlipwayPlanningSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(slipway_autoscaler_decision_seconds_bucket[10m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} takes {{ $value | humanizeDuration }} to plan"
          description: "Pending pods wait that much longer for a node. Check the agent's CPU."
  - name: slipway-canary
    rules:
      - alert: SlipwayCanaryFailing
        expr: max by (job, canary) (slipway_canary_nodes{state="failing"} and on (job, instance) slipway_agent_leader == 1) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes fail the Canary {{ $labels.canary }}"
          description: "`slipway get canaries -o wide` names them, each with its cause."
      - alert: SlipwayCanaryUncovered
        expr: max by (job, canary) (slipway_canary_nodes{state="uncovered"} and on (job, instance) slipway_agent_leader == 1) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The Canary {{ $labels.canary }} has no pod on {{ $value }} nodes"
          description: "`slipway get canaries -o wide` names them, each with its cause."
