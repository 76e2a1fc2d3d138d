# A namespace in which the gate can hold pods, and a workload for it to hold.
apiVersion: v1
kind: Namespace
metadata:
  name: shop
  labels:
    slipway.dev/gate: enabled
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  namespace: shop
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: web}
  template:
    metadata:
      labels: {app.kubernetes.io/name: web, app.kubernetes.io/version: "1"}
    spec:
      containers:
        - name: web
          image: registry.k8s.io/pause:3.10
