image:
  # Where you pushed the image that deploy/Dockerfile builds.
  repository: dredge
  # Default: the chart's appVersion.
  tag: ""
  pullSecrets: []

tls:
  # A secret with tls.crt, tls.key and ca.crt, for mutual TLS on every port but the dashboard's.
  secretName: ""
  # The DNS name in that certificate. All pods share it.
  name: dredge

# Allows a cluster without tls.secretName, or an etcd at http://. Whoever reaches such a port can read and
# write all that the pods can.
insecure: false

http:
  # A secret whose key `token` guards the dashboard, the JSON API and the metrics.
  secretName: dredge-http

etcd:
  # The members of an etcd that you run. With it, several coordinators share one durable queue.
  urls: []
  # A secret with tls.crt, tls.key and ca.crt for etcd. Default: tls.secretName.
  secretName: ""

# Jobs reach nothing outside these prefixes, if there are any.
allowPaths: []

serviceAccount:
  # False uses an account that exists.
  create: true
  # Default: the release's full name.
  name: ""
  # For a cloud identity: eks.amazonaws.com/role-arn, iam.gke.io/gcp-service-account or
  # azure.workload.identity/client-id.
  annotations: {}

# These go to coordinators and workers alike.
env: []
envFrom: []
podLabels: {}
podAnnotations: {}
# "[::]" for IPv6. "$(POD_IP)" works too, but not with kubectl port-forward.
listenHost: 0.0.0.0

coordinator:
  # Default: 2 with etcd. Without it there can be only one.
  replicas: null
  # dredge holds up to three quarters of the memory limit, and runs a thread for each requested CPU.
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {memory: 4Gi}
  spill:
    size: 20Gi
    # Gives each pod a volume of this class. Default: the node's disk.
    storageClass: ""
  nodeSelector: {}
  tolerations: []

worker:
  # Unless autoscaling is on.
  replicas: 2
  resources:
    requests: {cpu: "4", memory: 8Gi}
    limits: {memory: 8Gi}
  spill:
    size: 100Gi
    storageClass: ""
  # Workers may run on spot nodes: select and tolerate those here.
  nodeSelector: {}
  tolerations: []
  # How many a drain may evict at once.
  maxUnavailable: 25%
  autoscaling:
    # Needs dredge_task_backlog in the external metrics API.
    enabled: false
    minReplicas: 1
    maxReplicas: 20
    tasksPerWorker: 10
