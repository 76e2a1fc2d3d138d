{{- $name := include "slipway-server.name" . }}
{{- $selector := include "slipway-server.selector" (list . "server") | fromYaml }}
{{- /* An upgrade with --reuse-values from a release without the console has no such values. */}}
{{- $console := .Values.console | default dict }}
{{- $metadata := include "slipway-server.metadata" (list . "" $selector) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- if not .Values.adminToken.existingSecret }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "slipway-server.metadata" (list . "-admin") | nindent 2 }}
data:
  token: {{ include "slipway-server.lasting" (list . "-admin" "token") | b64enc | quote }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- $metadata | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- include "slipway-server.labels" (list . $selector .Values.podLabels) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ quote $name }}
      {{- include "slipway-server.pod" (list . 65532) | nindent 6 }}
      affinity: {{- include "slipway-server.affinity" . | nindent 8 }}
      containers:
        - name: server
          {{- include "slipway-server.ownImage" . | nindent 10 }}
          args:
            - server
            - --listen=[::]:7447
            - --metrics-listen=[::]:9090
            - --tls-cert-file=/etc/slipway/tls/tls.crt
            - --tls-key-file=/etc/slipway/tls/tls.key
            - --admin-token-file=/etc/slipway/admin/token
            - --log-format={{ .Values.logFormat }}
            {{- if $console.enabled }}
            - --console-listen=[::]:7448
            {{- with $console.url }}
            - --console-url={{ . }}
            {{- end }}
            {{- if $console.plainHttp }}
            - --console-plain-http
            {{- end }}
            {{- end }}
            {{- if .Values.notifierSecret }}
            - --secrets-dir=/etc/slipway/notifiers
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: SLIPWAY_DATABASE_URL
              valueFrom:
                secretKeyRef:
                  {{- if .Values.postgres.enabled }}
                  name: {{ .Values.postgres.existingSecret | default (printf "%s-postgres" $name) | quote }}
                  key: url
                  {{- else }}
                  name: {{ quote .Values.database.existingSecret }}
                  key: {{ quote .Values.database.key }}
                  {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: grpc, containerPort: 7447}
            - {name: metrics, containerPort: 9090}
            {{- if $console.enabled }}
            - {name: console, containerPort: 7448}
            {{- end }}
          # Ten minutes, for a migration or the wait for another replica's.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          # Clients go on arriving for a moment after the endpoint is withdrawn.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          {{- include "slipway-server.container" . | nindent 10 }}
          volumeMounts:
            - {name: tls, mountPath: /etc/slipway/tls, readOnly: true}
            - {name: admin, mountPath: /etc/slipway/admin, readOnly: true}
            {{- if .Values.notifierSecret }}
            - {name: notifiers, mountPath: /etc/slipway/notifiers, readOnly: true}
            {{- end }}
            {{- if .Values.database.caSecret }}
            - {name: database, mountPath: /etc/slipway/database, readOnly: true}
            {{- end }}
      volumes:
        - name: tls
          secret: {secretName: {{ .Values.tls.existingSecret | default (printf "%s-tls" $name) | quote }}}
        - name: admin
          secret: {secretName: {{ .Values.adminToken.existingSecret | default (printf "%s-admin" $name) | quote }}}
        {{- with .Values.notifierSecret }}
        - name: notifiers
          # The server must not wait for it.
          secret: {secretName: {{ quote . }}, optional: true}
        {{- end }}
        {{- with .Values.database.caSecret }}
        - name: database
          secret:
            secretName: {{ quote . }}
            items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- $metadata | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{- toYaml . | nindent 4 }}
  {{- end }}
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: grpc, port: {{ int .Values.service.port }}, targetPort: grpc, appProtocol: tls}
---
# Apart from the other, so that a load balancer never exposes the metrics.
apiVersion: v1
kind: Service
metadata: {{- include "slipway-server.metadata" (list . "-metrics" $selector) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- $metadata | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- $metadata | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{protocol: TCP, port: 7447}]
      {{- with .Values.networkPolicy.clientsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- if $console.enabled }}
    - ports: [{protocol: TCP, port: 7448}]
      {{- with .Values.networkPolicy.consoleFrom | default .Values.networkPolicy.clientsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
    - ports: [{protocol: TCP, port: 9090}]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
