{{- $name := printf "%s-worker" (include "dredge.name" .) }}
{{- $role := list . "worker" }}
{{- $scaling := .Values.worker.autoscaling }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "dredge.labels" $role | nindent 4 }}
spec:
  {{- if not $scaling.enabled }}
  replicas: {{ .Values.worker.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "dredge.labels" $role | nindent 6 }}
  template:
    {{- include "dredge.pod" $role | nindent 4 }}
          args:
            - worker
            - --coordinator={{ include "dredge.url" . }}
            - --listen={{ .Values.listenHost }}:7879
            - --advertise=$(POD_IP)
          ports:
            - {name: shuffle, containerPort: 7879}
          {{- /* A worker that waits for its coordinator is healthy, and a hung task times out by itself. */}}
          readinessProbe:
            tcpSocket: {port: shuffle}
          livenessProbe:
            tcpSocket: {port: shuffle}
            periodSeconds: 20
            timeoutSeconds: 15
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "dredge.labels" $role | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.worker.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "dredge.labels" $role | nindent 6 }}
{{- if $scaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "dredge.labels" $role | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: dredge_task_backlog
          selector:
            matchLabels: {service: {{ include "dredge.name" . }}}
        target: {type: AverageValue, averageValue: {{ $scaling.tasksPerWorker | quote }}}
  behavior:
    {{- /* A worker that leaves hands back its tasks, and they start again. */}}
    scaleDown:
      stabilizationWindowSeconds: 300
      policies: [{type: Percent, value: 25, periodSeconds: 60}, {type: Pods, value: 1, periodSeconds: 60}]
{{- end }}
