{{/* Short enough for "-postgres" and a StatefulSet's revision hash. */}}
{{- define "slipway-server.name" -}}
{{- $name := contains "slipway-server" .Release.Name | ternary .Release.Name (printf "%s-slipway-server" .Release.Name) }}
{{- .Values.fullnameOverride | default $name | replace "." "-" | trunc 43 | trimSuffix "-" }}
{{- end }}

{{/* Takes (list ROOT NAME_SUFFIX EXTRA_LABELS...). */}}
{{- define "slipway-server.metadata" -}}
{{- $ := first . -}}
name: {{ print (include "slipway-server.name" $) (index . 1) | quote }}
namespace: {{ $.Release.Namespace | quote }}
labels: {{- include "slipway-server.labels" (prepend (slice . 2) $) | nindent 2 }}
{{- end }}

{{/* Takes (list ROOT EXTRA_LABELS...). */}}
{{- define "slipway-server.labels" -}}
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

{{/* Takes (list ROOT "server"|"postgres"). */}}
{{- define "slipway-server.selector" -}}
app.kubernetes.io/name: slipway-{{ index . 1 }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- end }}

{{/* Takes (list ROOT IMAGE DEFAULT_TAG). */}}
{{- define "slipway-server.image" -}}
{{- $image := index . 1 }}
{{- $registry := (first .).Values.global.imageRegistry | default $image.registry | trimSuffix "/" }}
{{- $name := list $registry $image.repository | compact | join "/" }}
{{- $tagged := printf "%s:%s" $name ($image.tag | default (index . 2)) -}}
image: {{ list $tagged $image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* Slipway's own image. What global.slipwayImage sets wins. */}}
{{- define "slipway-server.ownImage" -}}
{{- $image := merge (deepCopy (.Values.global.slipwayImage | default dict)) .Values.image }}
{{- include "slipway-server.image" (list . $image .Chart.AppVersion) }}
{{- end }}

{{/* What every pod's spec has. Takes (list ROOT USER_ID). */}}
{{- define "slipway-server.pod" -}}
{{- $ := first . -}}
automountServiceAccountToken: false
# A Service named slipway-* would otherwise set SLIPWAY_* variables.
enableServiceLinks: false
{{- with $.Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with $.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ index . 1 }}
  runAsGroup: {{ index . 1 }}
  fsGroup: {{ index . 1 }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
nodeSelector: {{- merge (dict "kubernetes.io/os" "linux") $.Values.nodeSelector | toYaml | nindent 2 }}
tolerations:
  - {key: slipway.dev/unproven, operator: Exists, effect: NoSchedule}
  {{- with $.Values.tolerations }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- define "slipway-server.container" -}}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The user's affinity, and a preference for different nodes and zones. */}}
{{- define "slipway-server.affinity" -}}
{{- $affinity := deepCopy .Values.affinity }}
{{- $peers := dict "matchLabels" (include "slipway-server.selector" (list . "server") | fromYaml) }}
{{- $anti := $affinity.podAntiAffinity | default dict }}
{{- $key := "preferredDuringSchedulingIgnoredDuringExecution" }}
{{- range $topology, $weight := dict "kubernetes.io/hostname" 100 "topology.kubernetes.io/zone" 50 }}
{{- $apart := dict "weight" $weight "podAffinityTerm" (dict "labelSelector" $peers "topologyKey" $topology) }}
{{- $_ := set $anti $key (append (get $anti $key | default list) $apart) }}
{{- end }}
{{- toYaml (set $affinity "podAntiAffinity" $anti) }}
{{- end }}

{{/* Takes (list ROOT NAME_SUFFIX KEY). That key of the live Secret, or else a new random text. */}}
{{- define "slipway-server.lasting" -}}
{{- $ := first . }}
{{- $live := lookup "v1" "Secret" $.Release.Namespace (print (include "slipway-server.name" $) (index . 1)) }}
{{- dig "data" (index . 2) "" $live | b64dec | default (randAlphaNum 48) }}
{{- end }}
