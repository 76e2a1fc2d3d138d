{{- /* It runs where the agents do, and so borrows their helpers and values. */}}
{{- $agents := .Subcharts.agents }}
{{- $name := "slipway-keeper" }}
{{- $selector := include "slipway-agents.selector" $name | fromYaml }}
{{- $metadata := include "slipway-agents.metadata" (list $agents $name $selector) }}
{{- $server := include "slipway-server.name" .Subcharts.server }}
{{- $namespace := .Release.Namespace }}
{{- $admin := .Values.server.adminToken.existingSecret | default (printf "%s-admin" $server) }}
{{- $scheduler := .Values.agents.scheduler }}

{{- /* By the keeper's flag, each Secret that still has its usual name. */}}
{{- $made := dict "deployer-secret" "slipway-deployer-token" }}
{{- if and .Values.server.postgres.enabled (eq .Values.server.postgres.existingSecret "slipway-postgres") }}
{{- $_ := set $made "postgres-secret" "slipway-postgres" }}
{{- end }}
{{- if eq .Values.server.tls.existingSecret "slipway-tls" }}
{{- $_ := set $made "server-secret" "slipway-tls" }}
{{- end }}
{{- if and $scheduler.enabled $scheduler.webhook.enabled (eq $scheduler.webhook.existingSecret "slipway-webhook-certificate") }}
{{- $_ := set $made "webhook-secret" "slipway-webhook-certificate" }}
{{- end }}
{{- if eq .Values.agents.server.tokenSecret "slipway-agent-token" }}
{{- $_ := set $made "agent-secret" "slipway-agent-token" }}
{{- end }}
{{- $hosts := list $server (printf "%s.%s" $server $namespace) (printf "%s.%s.svc" $server $namespace) }}
{{- $hosts = concat $hosts (list (printf "%s.%s.svc.cluster.local" $server $namespace) "localhost" "127.0.0.1") .Values.keeper.extraHosts }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ append (values $made) "slipway-ca" | sortAlpha | toJson }}, verbs: [get, update]}
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ list $admin .Values.agents.server.caSecret | compact | toJson }}, verbs: [get]}
---
{{ include "slipway-agents.binding" (list $agents $name "Role" $name $namespace (list $name)) }}
{{- if hasKey $made "webhook-secret" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "slipway-agents.labels" (list $agents) | nindent 4 }}
rules:
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [slipway], verbs: [get, patch]}
---
{{ include "slipway-agents.binding" (list $agents $name "ClusterRole" $name "" (list $name)) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- $metadata | nindent 2 }}
spec:
  replicas: 1
  # Two would undo each other's change of hosts.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- include "slipway-agents.labels" (list $agents $selector .Values.agents.podLabels) | nindent 8 }}
      {{- with .Values.agents.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "slipway-agents.pod" $agents | nindent 6 }}
      containers:
        - name: keeper
          {{- include "slipway-agents.ownImage" $agents | nindent 10 }}
          args:
            - chart
            - keep
            - --namespace={{ $namespace }}
            - --lifetime={{ .Values.keeper.lifetime }}
            - --folder=/run/slipway
            - --admin-secret={{ $admin }}
            {{- if eq $admin "slipway-admin" }}
            - --make-admin-secret
            {{- end }}
            {{- with .Values.agents.server.caSecret }}
            - --trust-secret={{ . }}
            {{- end }}
            {{- range $flag, $secret := $made }}
            - --{{ $flag }}={{ $secret }}
            {{- end }}
            - --postgres-host={{ $server }}-postgres.{{ $namespace }}.svc
            - {{ join "," $hosts | printf "--server-host=%s" | quote }}
            - --metrics-listen=[::]:9090
            - --log-format={{ .Values.agents.logFormat }}
          # With these, `kubectl exec` gives an admin's command line.
          env:
            - {name: SLIPWAY_SERVER, value: {{ quote .Values.agents.server.url }}}
            - {name: SLIPWAY_CLUSTER, value: {{ quote .Values.agents.cluster }}}
            - {name: SLIPWAY_TOKEN_FILE, value: /run/slipway/token}
            {{- if .Values.agents.server.caSecret }}
            - {name: SLIPWAY_CA_FILE, value: /run/slipway/ca.crt}
            {{- end }}
          ports:
            - {name: health, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 3
          resources: {{- toYaml .Values.keeper.resources | nindent 12 }}
          {{- include "slipway-agents.container" $agents | nindent 10 }}
          volumeMounts:
            - {name: run, mountPath: /run/slipway}
      volumes:
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
