{{- range $type := include "slipway-agents.enabled" . | fromJsonArray }}
{{- $agent := get $.Values $type }}
{{- $name := printf "slipway-%s" $type }}
{{- $selector := include "slipway-agents.selector" $name | fromYaml }}
{{- $metadata := include "slipway-agents.metadata" (list $ $name $selector) }}
{{- $webhook := and (eq $type "scheduler") $.Values.scheduler.webhook.enabled }}
{{- $permit := and (eq $type "scheduler") $.Values.scheduler.permit.enabled }}

{{- /* A rolling update would wait for ever behind a pod that does not elect: see the affinity helper. */}}
{{- $recreate := not $agent.leaderElection }}
{{- range lookup "apps/v1" "Deployment" $.Release.Namespace $name | dig "spec" "template" "spec" "containers" list }}
{{- if has "--leader-elect=false" (.args | default list) }}{{ $recreate = true }}{{ end }}
{{- end }}

{{- $annotations := dict "kubectl.kubernetes.io/default-container" "agent" }}
{{- if $permit }}
{{- $config := include "slipway-agents.kubeSchedulerConfig" (list $ "slipway-kube-scheduler") }}
{{- $_ := set $annotations "checksum/kube-scheduler" (sha256sum $config) }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata | nindent 2 }}
  {{- with dig "serviceAccount" "annotations" dict $agent }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- $metadata | nindent 2 }}
spec:
  replicas: {{ int $agent.replicas }}
  strategy:
    {{- if $recreate }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- include "slipway-agents.labels" (list $ $selector $.Values.podLabels) | nindent 8 }}
      annotations: {{- merge $annotations $.Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "slipway-agents.pod" $ | nindent 6 }}
      affinity: {{- include "slipway-agents.affinity" (list $ $name $agent.leaderElection) | nindent 8 }}
      containers:
        - name: agent
          {{- include "slipway-agents.ownImage" $ | nindent 10 }}
          args:
            - agent
            - {{ $type }}
            - {{ printf "--server=%s" $.Values.server.url | quote }}
            - {{ printf "--cluster=%s" $.Values.cluster | quote }}
            {{- if $.Values.server.tokenSecret }}
            - --token-file=/etc/slipway/token/token
            {{- end }}
            {{- if $.Values.server.caSecret }}
            - --ca-file=/etc/slipway/ca/ca.crt
            {{- end }}
            - --namespace={{ $.Release.Namespace }}
            - --leader-elect={{ $agent.leaderElection }}
            - --metrics-listen=[::]:9090
            - --log-format={{ $.Values.logFormat }}
            {{- if ne $type "canary" }}
            - {{ join "," $.Values.scheduler.permit.schedulerNames | printf "--scheduler-name=%s" | quote }}
            {{- with $.Values.exemptNamespaces }}
            - {{ join "," . | printf "--exempt-namespace=%s" | quote }}
            {{- end }}
            {{- end }}
            {{- if $permit }}
            - --extender-listen=127.0.0.1:8888
            {{- end }}
            {{- if $webhook }}
            - --webhook-listen=[::]:8443
            - --webhook-cert-file=/etc/slipway/webhook/tls.crt
            - --webhook-key-file=/etc/slipway/webhook/tls.key
            {{- end }}
            {{- range $agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with $.Values.env }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: metrics, containerPort: 9090}
            {{- if $webhook }}
            - {name: webhook, containerPort: 8443}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          {{- if $webhook }}
          # API servers go on calling for a moment after the endpoint is withdrawn.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          {{- end }}
          resources: {{- toYaml $agent.resources | nindent 12 }}
          {{- include "slipway-agents.container" $ | nindent 10 }}
          {{- if or $.Values.server.tokenSecret $.Values.server.caSecret $webhook }}
          volumeMounts:
            {{- if $.Values.server.tokenSecret }}
            - {name: token, mountPath: /etc/slipway/token, readOnly: true}
            {{- end }}
            {{- if $.Values.server.caSecret }}
            - {name: ca, mountPath: /etc/slipway/ca, readOnly: true}
            {{- end }}
            {{- if $webhook }}
            - {name: webhook, mountPath: /etc/slipway/webhook, readOnly: true}
            {{- end }}
          {{- end }}
        {{- if $permit }}
        - {{ include "slipway-agents.kubeScheduler" $ | indent 10 | trim }}
          # This asks the agent, on purpose: a scheduler whose agent is not ready can place nothing, and
          # a restart hands its Lease to another replica. There is no readiness probe, so that while
          # this container runs, the agent's decides the webhook's endpoints.
          livenessProbe:
            httpGet: {path: /readyz, port: 9090}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 6
        {{- end }}
      {{- if or $.Values.server.tokenSecret $.Values.server.caSecret $webhook $permit }}
      volumes:
        {{- with $.Values.server.tokenSecret }}
        - name: token
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with $.Values.server.caSecret }}
        - name: ca
          secret:
            secretName: {{ quote . }}
            # The Secret may be the server's own, with its private key.
            items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
        {{- if $webhook }}
        - name: webhook
          secret: {secretName: {{ $.Values.scheduler.webhook.existingSecret | default "slipway-webhook-tls" | quote }}}
        {{- end }}
        {{- if $permit }}
        - name: kube-scheduler
          configMap: {name: slipway-kube-scheduler}
        {{- end }}
      {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- $metadata | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
---
# For scraping. Its name becomes the `job` label, by which the alert rules tell agents apart.
apiVersion: v1
kind: Service
metadata: {{- $metadata | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
{{- if $.Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "slipway-agents.metadata" (list $ $name $selector $.Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  endpoints:
    - port: metrics
{{- end }}
{{- if $.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- $metadata | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{protocol: TCP, port: 9090}]
      {{- with $.Values.networkPolicy.metricsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- if $webhook }}
    # No selector can name a managed cluster's API servers.
    - ports: [{protocol: TCP, port: 8443}]
    {{- end }}
{{- end }}
{{- end }}
