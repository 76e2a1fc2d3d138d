{{- /* Refusals that the schema could not explain. This file renders nothing. */}}
{{- if and .Values.database.existingSecret .Values.postgres.enabled }}
{{- fail "set only one of database.existingSecret and postgres.enabled: the server has one database" }}
{{- else if not (or .Values.database.existingSecret .Values.postgres.enabled) }}
{{- fail "the server needs a database: set database.existingSecret to a Secret that holds a postgres:// URL, or postgres.enabled=true for a trial" }}
{{- end }}
{{- if and .Values.tls.existingSecret .Values.certManager.enabled }}
{{- fail "set only one of tls.existingSecret and certManager.enabled: the server has one certificate, and the chart slipway sets the first" }}
{{- end }}
{{- if and .Values.tls.existingSecret .Values.tls.extraHosts }}
{{- fail "tls.extraHosts cannot add names to the certificate in tls.existingSecret: set only one of them, or with the chart slipway use keeper.extraHosts" }}
{{- end }}
{{- if and .Values.certManager.issuerRef (not .Values.certManager.enabled) }}
{{- fail "certManager.issuerRef needs certManager.enabled=true" }}
{{- end }}

{{- $reserved := dict
  "insecure" "it would make every pod in the cluster an admin"
  "database-url" "use database.existingSecret"
  "listen" "use service.port"
  "metrics-listen" "the probes depend on it"
  "console-listen" "use console.enabled"
  "console-url" "use console.url"
  "console-plain-http" "use console.plainHttp"
  "tls-cert-file" "use tls.existingSecret"
  "tls-key-file" "use tls.existingSecret"
  "admin-token-file" "use adminToken.existingSecret"
  "log-format" "use logFormat" }}
{{- range .Values.env }}
{{- $why := get $reserved (trimPrefix "SLIPWAY_" .name | lower | replace "_" "-") }}
{{- if and (hasPrefix "SLIPWAY_" .name) $why }}
{{- fail (printf "env must not set %s: %s" .name $why) }}
{{- end }}
{{- end }}
{{- range .Values.extraArgs }}
{{- $flag := splitList "=" . | first }}
{{- with get $reserved (trimPrefix "--" $flag) }}
{{- fail (printf "extraArgs must not set %s: %s" $flag .) }}
{{- end }}
{{- end }}

{{- range include "slipway-server.selector" (list . "server") | fromYaml | keys }}
{{- if hasKey $.Values.podLabels . }}
{{- fail (printf "podLabels must not set %s: the chart selects its pods by it" .) }}
{{- end }}
{{- end }}
