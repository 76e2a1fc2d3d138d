# README.md describes every value.

# Set either database.existingSecret or postgres.enabled.
database:
  existingSecret: ""
  key: url
  caSecret: ""
postgres:
  enabled: false
  existingSecret: ""
  image:
    registry: docker.io
    repository: postgres
    tag: "18"
    digest: ""
    pullPolicy: IfNotPresent
  storage:
    size: 8Gi
    className: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}

global:
  imageRegistry: ""
  slipwayImage: {}
image:
  registry: ""
  repository: slipway
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

fullnameOverride: ""
replicas: 2

adminToken:
  existingSecret: ""
tls:
  existingSecret: ""
  extraHosts: []
certManager:
  enabled: false
  issuerRef: {}
notifierSecret: ""

service:
  type: ClusterIP
  port: 7447
  annotations: {}
  loadBalancerSourceRanges: []
console:
  enabled: true
  url: ""
  plainHttp: false
  ingress:
    enabled: false
    className: ""
    annotations: {}
    tlsSecret: ""
serviceAccount:
  annotations: {}

logFormat: json
extraArgs: []
env: []
resources:
  requests: {cpu: 100m, memory: 128Mi}
priorityClassName: system-cluster-critical
nodeSelector: {}
tolerations: []
affinity: {}
podAnnotations: {}
podLabels: {}

networkPolicy:
  enabled: false
  clientsFrom: []
  consoleFrom: []
  metricsFrom: []
serviceMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
