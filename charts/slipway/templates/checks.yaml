{{- /* Refusals that the schema could not explain. This file renders nothing. */}}
{{- if .Values.image }}
{{- fail "this chart has no value image, since its parts could not see it: set global.slipwayImage.registry and its kin" }}
{{- end }}
{{- $address := printf "https://%s:%d" (include "slipway-server.name" .Subcharts.server) (int .Values.server.service.port) }}
{{- if and (eq .Values.agents.server.url "https://slipway-server:7447") (ne .Values.agents.server.url $address) }}
{{- fail (printf "set agents.server.url to %s, where the server now is" $address) }}
{{- end }}
{{- if and (eq .Values.agents.server.caSecret "slipway-tls") (ne .Values.server.tls.existingSecret "slipway-tls") }}
{{- fail "the server has a certificate of yours: set agents.server.caSecret to a Secret with its CA, or to \"\" for a public one" }}
{{- end }}
