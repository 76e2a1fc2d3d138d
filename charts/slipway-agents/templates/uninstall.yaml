{{- if (.Values.uninstallHook).enabled }}
{{- $name := "slipway-uninstall" }}
{{- $labels := include "slipway-agents.labels" (list .) }}
{{- /* These exist only while the release is being uninstalled. */}}
{{- $hook := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "slipway-agents.metadata" (list . $name) | nindent 2 }}
  annotations: {{- toYaml $hook | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{- toYaml $hook | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [list, patch, delete]}
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list, delete]}
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [list]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingadmissionpolicies]
    verbs: [list]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingadmissionpolicies]
    resourceNames: [slipway]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "slipway-agents.metadata" (list . $name) | nindent 2 }}
  annotations: {{- toYaml $hook | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, patch, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [delete]}
  - {apiGroups: [apps], resources: [deployments/scale], verbs: [patch]}
{{- range $kind, $namespace := dict "ClusterRole" "" "Role" .Release.Namespace }}
{{- $binding := include "slipway-agents.binding" (list $ $name $kind $name $namespace (list $name)) | fromYaml }}
{{- $_ := set $binding.metadata "annotations" $hook }}
---
{{ toYaml $binding }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "slipway-agents.metadata" (list . $name) | nindent 2 }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
    helm.sh/hook-weight: "1"
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{- merge (include "slipway-agents.selector" $name | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      {{- include "slipway-agents.pod" . | nindent 6 }}
      containers:
        - name: uninstall
          {{- include "slipway-agents.ownImage" . | nindent 10 }}
          args: [uninstall, --namespace={{ .Release.Namespace }}]
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          {{- include "slipway-agents.container" . | nindent 10 }}
{{- end }}
