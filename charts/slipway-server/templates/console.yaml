{{- $console := .Values.console | default dict }}
{{- $ingress := $console.ingress | default dict }}
{{- if and $ingress.enabled (not (and $console.enabled (hasPrefix "https://" ($console.url | default "")))) }}
{{- fail "console.ingress needs console.enabled, and an https:// address in console.url" }}
{{- end }}
{{- if $console.enabled }}
{{- $selector := include "slipway-server.selector" (list . "server") | fromYaml }}
{{- $metadata := include "slipway-server.metadata" (list . "-console" $selector) }}
---
# Apart from the gRPC Service, so that a load balancer for agents never exposes the console.
apiVersion: v1
kind: Service
metadata: {{- $metadata | nindent 2 }}
spec:
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: console, port: 7448, targetPort: console, appProtocol: {{ if $console.plainHttp }}http{{ else }}https{{ end }}}
{{- if $ingress.enabled }}
{{- $host := (urlParse $console.url).hostname }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- $metadata | nindent 2 }}
  {{- with $ingress.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote $host }}]
      {{- with $ingress.tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "slipway-server.name" . }}-console
                port: {name: console}
{{- end }}
{{- end }}
