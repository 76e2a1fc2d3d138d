# A group that scales from zero, a gate with two checks, and a canary.
# Put in your own autoScalingGroup and url. Without its image, the Canary takes the agent's.
apiVersion: slipway.dev/v1
kind: NodeGroup
metadata:
  name: general
spec:
  autoScalingGroup: general
  minSize: 0
  maxSize: 50
  pricePerHour: 0.768
  template:
    labels:
      pool: general
  scaleDown:
    unneededTime: 10m
    utilizationThreshold: 0.5
---
apiVersion: slipway.dev/v1
kind: Autoscaler
metadata:
  name: default
spec:
  scaleDown:
    delayAfterAdd: 10m
  drain:
    minReplicaCount: 0
    skipNodesWithLocalStorage: true
    settleTime: 5s
  prewarm:
    maxNodes: 10
---
apiVersion: slipway.dev/v1
kind: Check
metadata:
  name: database-ready
spec:
  http:
    url: http://127.0.0.1:8080/ready
  interval: 5s
  attemptTimeout: 2s
  timeout: 5m
---
apiVersion: slipway.dev/v1
kind: Check
metadata:
  name: sign-off
spec:
  external: {}
  timeout: 24h
---
apiVersion: slipway.dev/v1
kind: Gate
metadata:
  name: shop
spec:
  namespaces: [shop]
  selector:
    matchLabels:
      tier: web
  checks: [database-ready, sign-off]
---
apiVersion: slipway.dev/v1
kind: Canary
metadata:
  name: canary
spec:
  namespace: slipway-canary
  image: example.com/slipway:0.2.0
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - key: node-role.kubernetes.io/infra
      operator: Exists
