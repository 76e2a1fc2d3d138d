{{- if .Values.postgres.enabled }}
{{- $name := printf "%s-postgres" (include "slipway-server.name" .) }}
{{- $selector := include "slipway-server.selector" (list . "postgres") | fromYaml }}
{{- $metadata := include "slipway-server.metadata" (list . "-postgres" $selector) }}
{{- if not .Values.postgres.existingSecret }}
{{- $password := include "slipway-server.lasting" (list . "-postgres" "password") }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- $metadata | nindent 2 }}
  annotations:
    # The volume outlives the release, and opens only with this password.
    helm.sh/resource-policy: keep
data:
  password: {{ b64enc $password | quote }}
  url: {{ printf "postgres://slipway:%s@%s.%s.svc:5432/slipway" (urlquery $password | replace "+" "%20") $name .Release.Namespace | b64enc | quote }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- $metadata | nindent 2 }}
spec:
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: postgres, port: 5432, targetPort: postgres}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- $metadata | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ quote $name }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      # No version here: an upgrade of Slipway should not restart its database.
      labels: {{- merge (dict "app.kubernetes.io/part-of" "slipway") $selector .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "slipway-server.pod" (list . 999) | nindent 6 }}
      {{- with .Values.affinity.nodeAffinity }}
      affinity:
        nodeAffinity: {{- toYaml . | nindent 10 }}
      {{- end }}
      containers:
        - name: postgres
          {{- include "slipway-server.image" (list . .Values.postgres.image "18") | nindent 10 }}
          env:
            - {name: POSTGRES_USER, value: slipway}
            - {name: POSTGRES_DB, value: slipway}
            - {name: POSTGRES_PASSWORD_FILE, value: /etc/slipway/postgres/password}
          ports:
            - {name: postgres, containerPort: 5432}
          # Over TCP, which the image's temporary server of the first start does not listen on.
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=slipway]
            periodSeconds: 5
            timeoutSeconds: 3
          resources: {{- toYaml .Values.postgres.resources | nindent 12 }}
          {{- include "slipway-server.container" . | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql}
            - {name: run, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
            - {name: postgres, mountPath: /etc/slipway/postgres, readOnly: true}
      volumes:
        - name: postgres
          secret: {secretName: {{ .Values.postgres.existingSecret | default $name | quote }}}
        # In memory, since an emptyDir on disk keeps an autoscaler from draining the node.
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        volumeMode: Filesystem
        {{- with .Values.postgres.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote .Values.postgres.storage.size }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- $metadata | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{protocol: TCP, port: 5432}]
      from:
        - podSelector:
            matchLabels: {{- include "slipway-server.selector" (list . "server") | nindent 14 }}
{{- end }}
{{- end }}
