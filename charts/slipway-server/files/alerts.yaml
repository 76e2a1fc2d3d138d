# The server's group of the rules in the agents' chart.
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
