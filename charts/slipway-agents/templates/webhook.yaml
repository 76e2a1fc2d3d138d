{{- if and .Values.scheduler.enabled .Values.scheduler.webhook.enabled }}
{{- $host := printf "slipway-webhook.%s.svc" .Release.Namespace }}
{{- $metadata := include "slipway-agents.metadata" (list . "slipway-webhook") }}
{{- $tls := dict }}
{{- if .Values.certManager.enabled }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "slipway-agents.metadata" (list . "slipway-webhook-root") | nindent 2 }}
spec:
  selfSigned: {}
---
# A lasting CA, so that renewing the certificate never changes what the API server must trust.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "slipway-agents.metadata" (list . "slipway-webhook-ca") | nindent 2 }}
spec:
  isCA: true
  commonName: slipway-webhook-ca
  secretName: slipway-webhook-ca
  duration: 87600h
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: slipway-webhook-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- $metadata | nindent 2 }}
spec:
  ca: {secretName: slipway-webhook-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- $metadata | nindent 2 }}
spec:
  secretName: slipway-webhook-tls
  dnsNames: [{{ quote $host }}]
  issuerRef: {kind: Issuer, name: slipway-webhook}
{{- else if .Values.scheduler.webhook.existingSecret }}
{{- $tls = dict "ca.crt" (.Values.scheduler.webhook.caBundle | default "" | b64enc) }}
{{- else }}
{{- $tls = (lookup "v1" "Secret" .Release.Namespace "slipway-webhook-tls").data | default dict }}
{{- if not (and (get $tls "ca.crt") (get $tls "tls.crt") (get $tls "tls.key")) }}
{{- $ca := genCA "slipway-webhook-ca" 3650 }}
{{- $leaf := genSignedCert "slipway-webhook" nil (list $host) 3650 $ca }}
{{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "slipway-agents.metadata" (list . "slipway-webhook-tls") | nindent 2 }}
type: kubernetes.io/tls
data: {{- pick $tls "ca.crt" "tls.crt" "tls.key" | toYaml | nindent 2 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- $metadata | nindent 2 }}
spec:
  selector: {{- include "slipway-agents.selector" "slipway-scheduler" | nindent 4 }}
  ports:
    - {name: webhook, port: 8443, targetPort: webhook}
---
# `slipway bypass` adds a match condition of its own name, which an upgrade leaves alone.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: slipway
  labels: {{- include "slipway-agents.labels" (list . (dict "slipway.dev/bypassable" .Release.Namespace)) | nindent 4 }}
  {{- if .Values.certManager.enabled }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/slipway-webhook
  {{- end }}
{{- $reach := include "slipway-agents.webhookReach" (list . (get $tls "ca.crt")) }}
webhooks:
  - name: gate.slipway.dev
    failurePolicy: Fail
    rules:
      - operations: [CREATE]
        apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        scope: "*"
    {{- $reach | nindent 4 }}
  - name: images.slipway.dev
    failurePolicy: Fail
    rules:
      - operations: [UPDATE]
        apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        scope: "*"
    # Other updates of a pod must not depend on the agent.
    matchConditions:
      - name: image-changes
        expression: >-
          object.spec.containers.map(c, c.image) != oldObject.spec.containers.map(c, c.image)
          || object.spec.?initContainers.orValue([]).map(c, c.image) != oldObject.spec.?initContainers.orValue([]).map(c, c.image)
    {{- $reach | nindent 4 }}
  - name: rollouts.slipway.dev
    # Scaling and rollbacks go on while the agent is down.
    failurePolicy: Ignore
    rules:
      - operations: [UPDATE]
        apiGroups: [apps]
        apiVersions: [v1]
        resources: [deployments, statefulsets, daemonsets]
        scope: "*"
    {{- $reach | nindent 4 }}
{{- end }}
