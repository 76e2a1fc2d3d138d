apiVersion: v2
name: slipway
description: All of Slipway for one cluster, with its certificates and tokens made in the cluster
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.30.0-0"
keywords: [autoscaler, scheduler, canary]
dependencies:
  - {name: slipway-server, version: 0.2.0, alias: server}
  - {name: slipway-agents, version: 0.2.0, alias: agents}
