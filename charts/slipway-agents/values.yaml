# README.md describes every value.

cluster: default
server:
  url: ""
  tokenSecret: ""
  caSecret: ""

exemptNamespaces: []
ownerApiGroups: []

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

scheduler:
  enabled: true
  replicas: 2
  leaderElection: true
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  checkSecrets: []
  jobNamespaces: ["*"]
  webhook:
    enabled: true
    existingSecret: ""
    caBundle: ""
  permit:
    enabled: true
    schedulerNames: [slipway]
    image:
      registry: registry.k8s.io
      repository: kube-scheduler
      tag: ""
      digest: ""
      pullPolicy: IfNotPresent
    resources:
      requests: {cpu: 100m, memory: 128Mi}

autoscaler:
  enabled: true
  replicas: 2
  leaderElection: true
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  serviceAccount:
    annotations: {}

canary:
  enabled: true
  replicas: 2
  leaderElection: true
  extraArgs: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}

policy:
  enabled: true
  breakGlassGroups: ["slipway:break-glass"]

uninstallHook:
  enabled: false

certManager:
  enabled: false

logFormat: json
env: []
priorityClassName: system-cluster-critical
nodeSelector: {}
tolerations: []
affinity: {}
podAnnotations: {}
podLabels: {}

networkPolicy:
  enabled: false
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
