{{/* The enabled agents, as a JSON array. */}}
{{- define "slipway-agents.enabled" -}}
{{- $enabled := list }}
{{- range list "scheduler" "autoscaler" "canary" }}
{{- if (get $.Values .).enabled }}{{ $enabled = append $enabled . }}{{ end }}
{{- end }}
{{- toJson $enabled }}
{{- end }}

{{/* Takes (list ROOT NAME EXTRA_LABELS...). */}}
{{- define "slipway-agents.metadata" -}}
{{- $ := first . -}}
name: {{ index . 1 }}
namespace: {{ $.Release.Namespace | quote }}
labels: {{- include "slipway-agents.labels" (prepend (slice . 2) $) | nindent 2 }}
{{- end }}

{{/* Takes (list ROOT EXTRA_LABELS...). */}}
{{- define "slipway-agents.labels" -}}
{{- $ := first . }}
{{- $labels := dict
  "app.kubernetes.io/part-of" "slipway"
  "app.kubernetes.io/instance" $.Release.Name
  "app.kubernetes.io/managed-by" $.Release.Service
  "app.kubernetes.io/version" $.Chart.AppVersion
  "helm.sh/chart" (printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_") }}
{{- range rest . }}{{ $labels = merge $labels . }}{{ end }}
{{- toYaml $labels }}
{{- end }}

{{/* Takes a workload's name. */}}
{{- define "slipway-agents.selector" -}}
app.kubernetes.io/name: {{ . }}
app.kubernetes.io/part-of: slipway
{{- end }}

{{/* Takes (list ROOT IMAGE DEFAULT_TAG). */}}
{{- define "slipway-agents.image" -}}
{{- $image := index . 1 }}
{{- $registry := (first .).Values.global.imageRegistry | default $image.registry | trimSuffix "/" }}
{{- $name := list $registry $image.repository | compact | join "/" }}
{{- $tagged := printf "%s:%s" $name ($image.tag | default (index . 2)) -}}
image: {{ list $tagged $image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* Slipway's own image. What global.slipwayImage sets wins. */}}
{{- define "slipway-agents.ownImage" -}}
{{- $image := merge (deepCopy (.Values.global.slipwayImage | default dict)) .Values.image }}
{{- include "slipway-agents.image" (list . $image .Chart.AppVersion) }}
{{- end }}

{{/* What every pod's spec has. */}}
{{- define "slipway-agents.pod" -}}
# A Service named slipway-* would otherwise set SLIPWAY_* variables.
enableServiceLinks: false
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
nodeSelector: {{- merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toYaml | nindent 2 }}
tolerations:
  - {key: slipway.dev/unproven, operator: Exists, effect: NoSchedule}
  {{- with .Values.tolerations }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- define "slipway-agents.container" -}}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/*
Takes (list ROOT NAME ELECTS).

Recreate orders only a rollout. It does not stop the overlap after an eviction or a `kubectl scale`, nor
when election is turned on, where the Deployment controller first scales up the old ReplicaSet. So a pod
that does not elect repels every other pod of its agent from all Linux nodes, until it is gone.
*/}}
{{- define "slipway-agents.affinity" -}}
{{- $affinity := deepCopy (first .).Values.affinity }}
{{- $peers := dict "matchLabels" (include "slipway-agents.selector" (index . 1) | fromYaml) }}
{{- $anti := $affinity.podAntiAffinity | default dict }}
{{- if not (index . 2) }}
{{- $key := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $alone := dict "labelSelector" $peers "topologyKey" "kubernetes.io/os" }}
{{- $_ := set $anti $key (append (get $anti $key | default list) $alone) }}
{{- else }}
{{- $key := "preferredDuringSchedulingIgnoredDuringExecution" }}
{{- range $topology, $weight := dict "kubernetes.io/hostname" 100 "topology.kubernetes.io/zone" 50 }}
{{- $apart := dict "weight" $weight "podAffinityTerm" (dict "labelSelector" $peers "topologyKey" $topology) }}
{{- $_ := set $anti $key (append (get $anti $key | default list) $apart) }}
{{- end }}
{{- end }}
{{- toYaml (set $affinity "podAntiAffinity" $anti) }}
{{- end }}

{{/* What the permit scheduler's container shares with its stand-in for a bypass. */}}
{{- define "slipway-agents.kubeScheduler" -}}
{{- $permit := .Values.scheduler.permit }}
{{- $version := regexFind "[0-9]+\\.[0-9]+\\.[0-9]+" .Capabilities.KubeVersion.Version }}
{{- $version = $version | default (printf "%s.0" (regexFind "[0-9]+\\.[0-9]+" .Capabilities.KubeVersion.Version)) -}}
name: kube-scheduler
{{ include "slipway-agents.image" (list . $permit.image (printf "v%s" $version)) }}
command: [kube-scheduler]
args:
  - --config=/etc/slipway/kube-scheduler/config.yaml
  - --secure-port=0
  - --pod-max-in-unschedulable-pods-duration=30s
  - --logging-format={{ .Values.logFormat }}
resources: {{- toYaml $permit.resources | nindent 2 }}
{{ include "slipway-agents.container" . }}
volumeMounts:
  - {name: kube-scheduler, mountPath: /etc/slipway/kube-scheduler, readOnly: true}
{{- end }}

{{/* Takes (list ROOT NAME). The Lease has that name too. */}}
{{- define "slipway-agents.kubeSchedulerConfig" -}}
{{- $ := first . -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  qps: 200
  burst: 400
leaderElection:
  leaderElect: true
  resourceName: {{ index . 1 }}
  resourceNamespace: {{ $.Release.Namespace | quote }}
profiles:
  {{- range $.Values.scheduler.permit.schedulerNames }}
  - schedulerName: {{ quote . }}
  {{- end }}
{{- if eq (index . 1) "slipway-kube-scheduler" }}
extenders:
  - urlPrefix: http://127.0.0.1:8888
    filterVerb: filter
    preemptVerb: preempt
    bindVerb: bind
    nodeCacheCapable: true
    ignorable: false
    # Above the agent's --bind-timeout.
    httpTimeout: 6m
{{- end }}
{{- end }}

{{/* Takes (list ROOT BINDING_NAME ROLE_KIND ROLE_NAME NAMESPACE ACCOUNTS). No namespace means the whole cluster. */}}
{{- define "slipway-agents.binding" -}}
{{- $ := first . -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if index . 4 }}RoleBinding{{ else }}ClusterRoleBinding{{ end }}
metadata:
  name: {{ index . 1 }}
  {{- with index . 4 }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "slipway-agents.labels" (list $) | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ index . 2 }}, name: {{ index . 3 | quote }}}
subjects:
  {{- range index . 5 }}
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ $.Release.Namespace | quote }}}
  {{- end }}
{{- end }}

{{/* What the webhooks have in common. Takes the root and the CA bundle, which may be empty. */}}
{{- define "slipway-agents.webhookReach" -}}
{{- $root := first . -}}
admissionReviewVersions: [v1]
sideEffects: None
# A later webhook may change the labels or images that the verdict depends on.
reinvocationPolicy: IfNeeded
timeoutSeconds: 5
namespaceSelector:
  matchLabels:
    slipway.dev/gate: enabled
  matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values: {{ concat (list "kube-system" $root.Release.Namespace) $root.Values.exemptNamespaces | uniq | toJson }}
clientConfig:
  {{- with last . }}
  caBundle: {{ . }}
  {{- end }}
  service:
    namespace: {{ $root.Release.Namespace | quote }}
    name: slipway-webhook
    port: 8443
    path: /mutate
{{- end }}
