# A training run on Kubernetes, with KubeRay 1.6 or newer: kubectl apply -f configs/rayjob.yaml
#
# Build the image from a CUDA 13 devel base (vLLM compiles kernels) with wget and Python 3.14, headers included.
# Copy the repository into its WORKDIR, put a venv on its PATH, and run there:
#   pip install -c requirements/constraints.txt '.[vllm]'
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollout
spec:
  entrypoint: python scripts/train.py configs/multi-node.toml --out s3://my-bucket/runs/first
  # After a failure, including of the head pod, a new cluster reruns the command, which resumes from --out.
  backoffLimit: 3
  submissionMode: SidecarMode  # In the default mode, a head failure can become a status timeout, which is not retried.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # Ray does not start without a token. KubeRay generates one and passes it to the pods.
    headGroupSpec:
      serviceType: ClusterIP  # Keeps the dashboard inside the cluster.
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"  # A CUDA image can see a node's GPUs without requesting them.
      template:
        spec:
          containers:
            - name: head
              image: &image my-registry/rollout-service:0.1.0
              env: &env
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              envFrom: &credentials
                - secretRef: {name: rollout-s3}  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_DEFAULT_REGION.
              resources:
                limits: {cpu: 8, memory: 48Gi}
              volumeMounts: &mounts
                - {name: shared-memory, mountPath: /dev/shm}
          # Ray's object store and NCCL need more than the default 64 MB of /dev/shm. This counts toward the memory limit.
          volumes: &volumes
            - name: shared-memory
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                envFrom: *credentials
                resources:
                  limits: {cpu: 88, memory: 900Gi, nvidia.com/gpu: 8}
                volumeMounts: *mounts
            volumes: *volumes
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
