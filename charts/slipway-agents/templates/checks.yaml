{{- /* Refusals that the schema could not explain. This file renders nothing. */}}
{{- $agents := include "slipway-agents.enabled" . | fromJsonArray }}
{{- if not $agents }}
{{- fail "no agent is enabled: set scheduler.enabled, autoscaler.enabled or canary.enabled" }}
{{- end }}
{{- if not .Values.server.url }}
{{- fail "server.url is required: the Slipway server's address, such as https://slipway-server.slipway.svc:7447" }}
{{- end }}
{{- if and (hasPrefix "https://" .Values.server.url) (not .Values.server.tokenSecret) }}
{{- fail "server.tokenSecret is required: a Secret whose key `token` holds the output of `slipway token create NAME --role agent --cluster CLUSTER`" }}
{{- end }}
{{- $isLoopback := regexMatch `^http://(localhost|127(\.[0-9]+){3}|\[::1\])([:/]|$)` .Values.server.url }}
{{- if and (hasPrefix "http://" .Values.server.url) .Values.server.tokenSecret (not $isLoopback) }}
{{- fail "server.tokenSecret needs an https:// server.url: an agent sends no token in the clear. For a server run with --insecure, leave server.tokenSecret out" }}
{{- end }}
{{- if has "default-scheduler" .Values.scheduler.permit.schedulerNames }}
{{- fail "scheduler.permit.schedulerNames must not include default-scheduler: two schedulers would place the same pods. To hold the default scheduler's pods, use the webhook" }}
{{- end }}
{{- if and .Values.scheduler.webhook.existingSecret .Values.certManager.enabled }}
{{- fail "set only one of scheduler.webhook.existingSecret and certManager.enabled: the webhook has one certificate" }}
{{- end }}
{{- if and .Values.scheduler.webhook.caBundle (not .Values.scheduler.webhook.existingSecret) }}
{{- fail "scheduler.webhook.caBundle needs scheduler.webhook.existingSecret" }}
{{- end }}

{{- $reserved := dict
  "leader-elect" "use the agent's leaderElection value, which also keeps two replicas from acting at once"
  "lease-duration" "a short Lease could let two replicas act at once"
  "namespace" "agents with a Lease in another namespace would act beside these; install the release there instead"
  "cluster" "use the value cluster"
  "server" "use server.url"
  "token-file" "use server.tokenSecret"
  "ca-file" "use server.caSecret"
  "scheduler-name" "use scheduler.permit.schedulerNames"
  "exempt-namespace" "use exemptNamespaces"
  "log-format" "use logFormat"
  "metrics-listen" "the probes depend on it"
  "extender-listen" "use scheduler.permit.enabled"
  "webhook-listen" "use scheduler.webhook.enabled"
  "webhook-cert-file" "the chart provides the certificate"
  "webhook-key-file" "the chart provides the certificate" }}
{{- range .Values.env }}
{{- $why := get $reserved (trimPrefix "SLIPWAY_" .name | lower | replace "_" "-") }}
{{- if and (hasPrefix "SLIPWAY_" .name) $why }}
{{- fail (printf "env must not set %s: %s" .name $why) }}
{{- end }}
{{- end }}
{{- range $type := $agents }}
{{- $agent := get $.Values $type }}
{{- if and (not $agent.leaderElection) (gt (int $agent.replicas) 1) }}
{{- fail (printf "%s.replicas is %d but %s.leaderElection is false: without leader election every replica would act. Set %s.replicas=1, or turn election on" $type (int $agent.replicas) $type $type) }}
{{- end }}
{{- range $agent.extraArgs }}
{{- $flag := splitList "=" . | first }}
{{- with get $reserved (trimPrefix "--" $flag) }}
{{- fail (printf "%s.extraArgs must not set %s: %s" $type $flag .) }}
{{- end }}
{{- end }}
{{- end }}

{{- range include "slipway-agents.selector" "any" | fromYaml | keys }}
{{- if hasKey $.Values.podLabels . }}
{{- fail (printf "podLabels must not set %s: the chart selects its pods by it" .) }}
{{- end }}
{{- end }}
