# One job in one pod, with no cluster. The Job's name is the job id: a pod that replaces another keeps its
# finished tasks, and the job applies once. So give each new piece of work a new name.
apiVersion: batch/v1
kind: Job
metadata:
  name: zorder-orders-2030-01
spec:
  backoffLimit: 6
  podFailurePolicy:
    rules:
      # An eviction or a lost spot node uses up no retry.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      # No retry mends a wrong request, refused data, an unsupported table or a failed verify.
      - action: FailJob
        onExitCodes: {containerName: dredge, operator: In, values: [2, 4, 5, 7]}
  template:
    spec:
      restartPolicy: Never
      # For a cloud identity, name a service account that has one.
      serviceAccountName: default
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: dredge
          image: dredge:0.2.0
          args: [optimize, s3://lake/orders, --zorder-by, "customer,day"]
          env:
            - name: DREDGE_JOB_ID
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            - name: DREDGE_MEMORY_LIMIT
              valueFrom: {resourceFieldRef: {resource: limits.memory}}
            - name: DREDGE_THREADS
              valueFrom: {resourceFieldRef: {resource: requests.cpu}}
            - {name: TMPDIR, value: /spill}
            - {name: DREDGE_FORMAT, value: json}
            - {name: DREDGE_LOG_FORMAT, value: json}
          # AWS_ACCESS_KEY_ID and the like, where there is no cloud identity.
          envFrom:
            - secretRef: {name: dredge-storage, optional: true}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: spill, mountPath: /spill}
      volumes:
        - name: spill
          emptyDir: {sizeLimit: 50Gi}
