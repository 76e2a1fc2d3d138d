apiVersion: v2
name: slipway-server
description: Slipway's server, which keeps the specs and verdicts of any number of clusters in Postgres
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.30.0-0"
keywords: [autoscaler, scheduler, canary]
