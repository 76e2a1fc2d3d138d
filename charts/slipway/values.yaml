# README.md describes every value.

global:
  slipwayImage:
    registry: ""

specs: []

keeper:
  lifetime: 8760h
  extraHosts: []
  resources:
    requests: {cpu: 10m, memory: 32Mi}

# The values of the chart slipway-server. The keeper makes each Secret that keeps the name that it has here.
server:
  fullnameOverride: slipway-server
  postgres:
    enabled: true
    existingSecret: slipway-postgres
  adminToken:
    existingSecret: slipway-admin
  tls:
    existingSecret: slipway-tls
  notifierSecret: slipway-notifiers

# The values of the chart slipway-agents.
agents:
  server:
    url: https://slipway-server:7447
    tokenSecret: slipway-agent-token
    caSecret: slipway-tls
  scheduler:
    webhook:
      existingSecret: slipway-webhook-certificate
  autoscaler:
    extraArgs: [--start-without-region]
  uninstallHook:
    enabled: true
