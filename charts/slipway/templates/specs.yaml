{{- $agents := .Subcharts.agents }}
{{- $name := "slipway-specs" }}
{{- $objects := list }}
{{- range .Values.specs }}
{{- $objects = append $objects (merge (deepCopy .) (dict "apiVersion" "slipway.dev/v1")) }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "slipway-agents.metadata" (list $agents $name) | nindent 2 }}
data:
  specs.json: {{ toPrettyJson $objects | quote }}
---
# It runs at an upgrade even with no specs, to prune the last of them.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "slipway-agents.metadata" (list $agents $name) | nindent 2 }}
  annotations:
    helm.sh/hook: {{ if .Values.specs }}post-install,{{ end }}post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{- merge (include "slipway-agents.selector" $name | fromYaml) .Values.agents.podLabels | toYaml | nindent 8 }}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      {{- include "slipway-agents.pod" $agents | nindent 6 }}
      containers:
        - name: specs
          {{- include "slipway-agents.ownImage" $agents | nindent 10 }}
          args:
            - chart
            - specs
            - --filename=/etc/slipway/specs/specs.json
            - {{ printf "--server=%s" .Values.agents.server.url | quote }}
            - {{ printf "--cluster=%s" .Values.agents.cluster | quote }}
            - --token-file=/etc/slipway/token/token
            {{- if .Values.agents.server.caSecret }}
            - --ca-file=/etc/slipway/ca/ca.crt
            {{- end }}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          {{- include "slipway-agents.container" $agents | nindent 10 }}
          volumeMounts:
            - {name: specs, mountPath: /etc/slipway/specs, readOnly: true}
            - {name: token, mountPath: /etc/slipway/token, readOnly: true}
            {{- if .Values.agents.server.caSecret }}
            - {name: ca, mountPath: /etc/slipway/ca, readOnly: true}
            {{- end }}
      volumes:
        - name: specs
          configMap: {name: {{ $name }}}
        - name: token
          secret: {secretName: slipway-deployer-token}
        {{- with .Values.agents.server.caSecret }}
        - name: ca
          secret:
            secretName: {{ quote . }}
            items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
