# One Check of each type, and a Gate that uses them.
apiVersion: slipway.dev/v1
kind: Check
metadata:
  name: schema-migrated
spec:
  http:
    url: https://migrations.example.com/status/${workload}/${version}
    # A Secret in the scheduler agent's namespace; each of its keys is a header.
    # With the Helm chart, list it in scheduler.checkSecrets.
    headersFromSecret:
      name: migrations-headers
    expectStatus: [200]
    expectBody: done
  interval: 5s
---
apiVersion: slipway.dev/v1
kind: Check
metadata:
  name: payments-serving
spec:
  grpc:
    address: payments.${namespace}.svc:9090
  consecutivePasses: 3
---
apiVersion: slipway.dev/v1
kind: Check
metadata:
  name: few-errors
spec:
  prometheus:
    url: http://prometheus.monitoring.svc:9090
    query: sum(rate(http_errors_total{namespace="${namespace}", app="${workload}"}[5m]))
    condition: "< 0.5"
  interval: 30s
  retries: 5
---
apiVersion: slipway.dev/v1
kind: Check
metadata:
  name: contract-tests
spec:
  job:
    template:
      spec:
        containers:
          - name: test
            image: example.com/contract-tests:1
            args: ["--version", "$(SLIPWAY_VERSION)"]
  attemptTimeout: 10m
  timeout: 25m
  retries: 1
  after: [schema-migrated]
---
apiVersion: slipway.dev/v1
kind: Check
metadata:
  name: release-approved
spec:
  external:
    # Token names.
    approvers: [release-pipeline]
---
apiVersion: slipway.dev/v1
kind: Check
metadata:
  name: office-hours
spec:
  window:
    timeZone: Europe/Berlin
    allow:
      - days: [Mon, Tue, Wed, Thu]
        from: "09:00"
        to: "17:00"
    freezes:
      - from: 2027-12-23
        to: 2028-01-02
        reason: year end
---
apiVersion: slipway.dev/v1
kind: Check
metadata:
  name: cluster-healthy
spec:
  canary:
    name: network
    minHealthyPercent: 90
---
apiVersion: slipway.dev/v1
kind: Check
metadata:
  name: staged
spec:
  promoted:
    cluster: staging
    soak: 2h
---
apiVersion: slipway.dev/v1
kind: Canary
metadata:
  name: network
spec:
  targets:
    dns: [kubernetes.default.svc.cluster.local]
    tcp: ["kubernetes.default.svc:443"]
---
apiVersion: slipway.dev/v1
kind: Gate
metadata:
  name: checkout
spec:
  namespaces: [checkout]
  # schema-migrated runs too, because contract-tests comes after it.
  checks: [payments-serving, contract-tests, release-approved, office-hours, cluster-healthy, staged]
  postChecks: [few-errors]
