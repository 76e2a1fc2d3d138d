{{- $agents := include "slipway-agents.enabled" . | fromJsonArray }}
{{- $labels := include "slipway-agents.labels" (list .) }}
{{- $accounts := list }}
{{- range $agents }}{{ $accounts = append $accounts (printf "slipway-%s" .) }}{{ end }}
---
# Every release has this object, under this name, so Helm refuses a second release in the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: slipway-agents
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
---
{{ include "slipway-agents.binding" (list . "slipway-agents" "ClusterRole" "slipway-agents" "" $accounts) }}

{{- range $type := $agents }}
{{- $name := printf "slipway-%s" $type }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
rules:
  {{- if ne $type "canary" }}
  - apiGroups: [""]
    resources: [namespaces, replicationcontrollers, persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [deployments, replicasets, statefulsets, daemonsets, controllerrevisions]
    verbs: [list, watch]
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, volumeattachments], verbs: [list, watch]}
  # Custom resources that own pods, and so may name checks.
  - {apiGroups: [argoproj.io], resources: [rollouts, experiments, analysisruns, workflows, cronworkflows], verbs: [list, watch]}
  - {apiGroups: [apps.kruise.io], resources: [clonesets, statefulsets, daemonsets], verbs: [list, watch]}
  {{- with $.Values.ownerApiGroups }}
  - {apiGroups: {{ toJson . }}, resources: ["*"], verbs: [list, watch]}
  {{- end }}
  {{- end }}
  {{- if eq $type "scheduler" }}
  - {apiGroups: [""], resources: [pods, pods/status], verbs: [patch]}
  {{- if $.Values.scheduler.permit.enabled }}
  - {apiGroups: [""], resources: [pods/binding], verbs: [create]}
  {{- end }}
  {{- else if eq $type "autoscaler" }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch, delete]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # For `surge`, which releases a pod from its ReplicaSet.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  # For `nominate`, which tells the scheduler where the plan has room for a pod.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  {{- else }}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- end }}
---
{{ include "slipway-agents.binding" (list $ $name "ClusterRole" $name "" (list $name)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "slipway-agents.metadata" (list $ $name) | nindent 2 }}
rules:
  # These stay when election is turned off, so that the last leader can give its Lease up.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}-agent], verbs: [get, update]}
  # Large state is split over ConfigMaps whose names are not known beforehand.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, update, delete]}
  {{- if eq $type "canary" }}
  # Its own pod, for the image.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  {{- else }}
  - {apiGroups: [""], resources: [configmaps], verbs: [watch]}
  {{- end }}
  {{- if and (eq $type "scheduler") $.Values.scheduler.checkSecrets }}
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ toJson $.Values.scheduler.checkSecrets }}, verbs: [get]}
  {{- end }}
---
{{ include "slipway-agents.binding" (list $ $name "Role" $name $.Release.Namespace (list $name)) }}
{{- end }}

{{- if and .Values.scheduler.enabled .Values.scheduler.jobNamespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: slipway-job-checks
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [get, create, delete]}
  # Only an Event says that admission has refused a Job's pod.
  - {apiGroups: [""], resources: [events], verbs: [list]}
{{- range .Values.scheduler.jobNamespaces }}
---
{{ include "slipway-agents.binding" (list $ "slipway-job-checks" "ClusterRole" "slipway-job-checks" (trimAll "*" .) (list "slipway-scheduler")) }}
{{- end }}
{{- end }}
