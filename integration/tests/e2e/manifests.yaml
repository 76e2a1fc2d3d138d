# Each kind of workload, spelt as people and charts spell them, with many fields that Kubernetes completes.
apiVersion: v1
kind: Service
metadata: {name: db}
spec: {clusterIP: None, selector: {app: db}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  labels: {app.kubernetes.io/version: "1.10"}
  annotations: {slipway.dev/checks: migrate}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata:
      creationTimestamp: null
      labels: {app: web}
      annotations:
        checksum/config: 5f2a
    spec:
      serviceAccountName: web
      hostNetwork: false
      imagePullSecrets: []
      securityContext:
      tolerations:
        - {key: spot, operator: Exists}
      initContainers:
        - {name: wait, image: busybox, command: [sh, -c, "true"]}
      containers:
        - name: main
          image: web:abc123
          args: ["--port", "8080"]
          env:
            - {name: EMPTY, value: ""}
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: CPU, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: 0.01, memory: 0.0625Gi}
            limits: {cpu: 1, memory: 1024Mi}
          readinessProbe: {httpGet: {port: http}, initialDelaySeconds: 0, failureThreshold: 0}
          livenessProbe: {grpc: {port: 8080}, periodSeconds: 5}
          lifecycle: {preStop: {httpGet: {port: 8080, path: /stop}}}
          securityContext: {allowPrivilegeEscalation: false, runAsUser: 1000}
          volumeMounts:
            - {name: config, mountPath: /etc/web, readOnly: false}
      volumes:
        - {name: config, configMap: {name: web}}
        - {name: keys, secret: {secretName: web, defaultMode: 0400}}
        - {name: scratch, emptyDir: {sizeLimit: 0.5Gi}}
        - {name: implied}
        - {name: host, hostPath: {path: /var/log}}
        - {name: token, projected: {sources: [{serviceAccountToken: {path: token}}]}}
        - {name: about, downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  serviceName: db
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      serviceAccount: db
      containers:
        - {name: main, image: "db:16", resources: {}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: logs}
spec:
  selector: {matchLabels: {app: logs}}
  template:
    metadata: {labels: {app: logs}}
    spec:
      hostNetwork: true
      containers:
        - {name: main, image: logs, ports: [{containerPort: 2020}]}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: hook
  annotations: {helm.sh/hook: "pre-install,pre-upgrade"}
spec:
  template:
    metadata: {labels: {app: hook}}
    spec:
      restartPolicy: Never
      containers:
        - {name: main, image: "hook:1"}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: nightly}
spec:
  schedule: "0 0 1 1 *"
  jobTemplate:
    spec:
      template:
        metadata: {labels: {app: nightly}}
        spec:
          restartPolicy: OnFailure
          containers:
            - {name: main, image: "nightly:1"}
---
apiVersion: v1
kind: Pod
metadata: {name: bare, labels: {app: bare}}
spec:
  containers:
    - name: main
      image: bare:1
      command: [sleep, "1"]
      env:
        - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-test
  labels: {test: "yes"}
  annotations: {helm.sh/hook: test}
spec:
  containers:
    - {name: wget, image: busybox}
