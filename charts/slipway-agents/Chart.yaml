apiVersion: v2
name: slipway-agents
description: Slipway's deployment gate, node autoscaler and node canary for one cluster
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.30.0-0"
keywords: [autoscaler, scheduler, canary]
