{{- define "dredge.name" -}}
{{ ternary .Release.Name (printf "%s-dredge" .Release.Name) (contains "dredge" .Release.Name) | trunc 51 | trimSuffix "-" }}
{{- end }}

{{- define "dredge.account" -}}
{{ .Values.serviceAccount.name | default (include "dredge.name" .) }}
{{- end }}

{{- define "dredge.url" -}}
{{ if .Values.tls.secretName }}https{{ else }}http{{ end }}://{{ include "dredge.name" . }}.{{ .Release.Namespace }}.svc:7878
{{- end }}

{{/* These take a list: the chart's context, and "coordinator" or "worker". */}}
{{- define "dredge.labels" -}}
app.kubernetes.io/name: dredge
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The pod template that both roles share. It ends inside its one container, which the caller finishes. */}}
{{- define "dredge.pod" -}}
{{- $chart := first . }}
{{- $values := $chart.Values }}
{{- $own := index $values (last .) }}
{{- $isWorker := eq (last .) "worker" }}
{{- $etcdSecret := and (not $isWorker) $values.etcd.secretName }}
{{- if not (or $values.tls.secretName $values.insecure) }}
{{- fail "set tls.secretName or, if the network itself is safe, insecure=true" }}
{{- end -}}
metadata:
  labels:
    {{- include "dredge.labels" . | nindent 4 }}
    {{- range $name, $value := $values.podLabels }}
    {{ $name }}: {{ $value | quote }}
    {{- end }}
  annotations:
    {{- /* A lone coordinator's jobs end with it. */}}
    cluster-autoscaler.kubernetes.io/safe-to-evict: {{ or $isWorker (not (empty $values.etcd.urls)) | quote }}
    {{- range $name, $value := $values.podAnnotations }}
    {{ $name }}: {{ $value | quote }}
    {{- end }}
spec:
  serviceAccountName: {{ include "dredge.account" $chart }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- /* Within the 30 s that a spot node may be given. */}}
  terminationGracePeriodSeconds: 25
  imagePullSecrets: {{ toJson $values.image.pullSecrets }}
  nodeSelector: {{ toJson $own.nodeSelector }}
  tolerations: {{ toJson $own.tolerations }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "dredge.labels" . | nindent 10 }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  volumes:
    - name: spill
      {{- if $own.spill.storageClass }}
      ephemeral:
        volumeClaimTemplate:
          spec:
            accessModes: [ReadWriteOnce]
            storageClassName: {{ $own.spill.storageClass }}
            resources:
              requests: {storage: {{ $own.spill.size | quote }}}
      {{- else }}
      emptyDir: {sizeLimit: {{ $own.spill.size | quote }}}
      {{- end }}
    {{- with $values.tls.secretName }}
    - name: tls
      secret: {secretName: {{ quote . }}, defaultMode: 0440}
    {{- end }}
    {{- with $etcdSecret }}
    - name: etcd
      secret: {secretName: {{ quote . }}, defaultMode: 0440}
    {{- end }}
  containers:
    - name: dredge
      image: "{{ $values.image.repository }}:{{ $values.image.tag | default $chart.Chart.AppVersion }}"
      resources: {{ toJson $own.resources }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: spill, mountPath: /spill}
        {{- if $values.tls.secretName }}
        - {name: tls, mountPath: /secrets/tls, readOnly: true}
        {{- end }}
        {{- if $etcdSecret }}
        - {name: etcd, mountPath: /secrets/etcd, readOnly: true}
        {{- end }}
      envFrom: {{ toJson $values.envFrom }}
      env:
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
        - name: DREDGE_MEMORY_LIMIT
          valueFrom: {resourceFieldRef: {resource: limits.memory}}
        {{- if dig "requests" "cpu" "" ($own.resources | default dict) }}
        - name: DREDGE_THREADS
          valueFrom: {resourceFieldRef: {resource: requests.cpu}}
        {{- end }}
        - {name: TMPDIR, value: /spill}
        - {name: DREDGE_LOG_FORMAT, value: json}
        - {name: DREDGE_INSECURE, value: {{ $values.insecure | quote }}}
        {{- if $values.tls.secretName }}
        - {name: DREDGE_TLS_CERT, value: /secrets/tls/tls.crt}
        - {name: DREDGE_TLS_KEY, value: /secrets/tls/tls.key}
        - {name: DREDGE_TLS_CA, value: /secrets/tls/ca.crt}
        - {name: DREDGE_TLS_NAME, value: {{ $values.tls.name | quote }}}
        {{- end }}
        {{- if not $isWorker }}
        - name: DREDGE_HTTP_TOKEN
          valueFrom: {secretKeyRef: {name: {{ $values.http.secretName | quote }}, key: token}}
        {{- end }}
        {{- range $values.env }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
