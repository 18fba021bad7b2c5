{{- $name := include "dredge.name" . }}
{{- $role := list . "coordinator" }}
{{- $replicas := .Values.coordinator.replicas }}
{{- if kindIs "invalid" $replicas }}{{ $replicas = ternary 1 2 (empty .Values.etcd.urls) }}{{ end }}
{{- if and (gt (int $replicas) 1) (not .Values.etcd.urls) }}
{{- fail "several coordinators need etcd.urls" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-coordinator
  labels: {{- include "dredge.labels" $role | nindent 4 }}
spec:
  replicas: {{ $replicas }}
  strategy:
    {{- /* Without etcd, two at once would be two clusters. */}}
    type: {{ if .Values.etcd.urls }}RollingUpdate{{ else }}Recreate{{ end }}
  selector:
    matchLabels: {{- include "dredge.labels" $role | nindent 6 }}
  template:
    {{- include "dredge.pod" $role | nindent 4 }}
          args:
            - coordinator
            - --listen={{ .Values.listenHost }}:7878
            - --http={{ .Values.listenHost }}:8080
            {{- range .Values.allowPaths }}
            - {{ printf "--allow-path=%s" . | quote }}
            {{- end }}
            {{- with .Values.etcd.urls }}
            - --advertise=$(POD_IP)
            - --etcd={{ join "," . }}
            - --etcd-prefix=/dredge/{{ $.Release.Namespace }}/{{ $.Release.Name }}
            {{- end }}
            {{- if .Values.etcd.secretName }}
            - --etcd-cert=/secrets/etcd/tls.crt
            - --etcd-key=/secrets/etcd/tls.key
            - --etcd-ca=/secrets/etcd/ca.crt
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7878}
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "dredge.labels" $role | nindent 4 }}
spec:
  selector: {{- include "dredge.labels" $role | nindent 4 }}
  ports:
    - {name: grpc, port: 7878, targetPort: grpc, appProtocol: tcp}
    - {name: http, port: 8080, targetPort: http}
{{- /* For a lone coordinator, a budget would either allow everything or block every drain. */}}
{{- if gt (int $replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-coordinator
  labels: {{- include "dredge.labels" $role | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "dredge.labels" $role | nindent 6 }}
{{- end }}
