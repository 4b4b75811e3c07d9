# A Ray cluster on AWS. From the repository's root, with boto3 installed: ray up configs/ray-cluster.yaml
#
# First create these two instance profiles. By default, workers have none and the head cannot pass a role.
#   rollout-worker: read, write, list and delete in the output bucket.
#   rollout-head: the same, AmazonEC2FullAccess, iam:PassRole on the workers' role, and ssm:GetParameters for the AMI.
# Also create a security group that allows traffic between its members and SSH from your IP only. Set its id below.
# Ray's default group would open SSH to everyone.
cluster_name: rollout
max_workers: 4

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # A stopped node's disk is still billed.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # Actors size their thread pools by the smallest node that has CPU resources.
    node_config:
      InstanceType: m6i.4xlarge
      # Ray's default AMI is too old for CUDA 13. This one has the driver, the toolkit and a C compiler, and without
      # Docker /dev/shm is half of the memory.
      ImageId: &image
        resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: rollout-head}
      SecurityGroupIds: &group [sg-your-group]
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 1000, VolumeType: gp3, Iops: 4000, Throughput: 1000}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 192, GPU: 8}
    node_config:
      InstanceType: p5.48xlarge  # 8 H100s of 80 GB.
      # InstanceMarketOptions: {MarketType: spot}  # Uncomment for spot workers.
      ImageId: *image
      IamInstanceProfile: {Name: rollout-worker}
      SecurityGroupIds: *group
      BlockDeviceMappings: *disk

# `ray submit` copies one script and the package is unpublished, so each node installs a copy of this directory.
file_mounts:
  ~/rollout-service: .
rsync_filter: [.gitignore]
rsync_exclude: [.git]

setup_commands:
  # A new node runs unattended upgrades, which temporarily hold apt's locks.
  - >-
    for try in $(seq 60); do sudo apt-get update -qq && sudo apt-get install -y -qq python3-venv && exit;
    sleep 10; done; exit 1
  # Ray needs the same Python on every node, including the patch version. A pinned uv installs the same one each time.
  - /usr/bin/python3 -m venv ~/uv && ~/uv/bin/pip install --quiet -c ~/rollout-service/requirements/constraints.txt uv
  - ~/uv/bin/uv venv --quiet --allow-existing --seed --managed-python --python 3.14 ~/venv
  # Ray reads ~/.bashrc before each command, so a submitted script runs with this Python, in the repository.
  - grep -qF '~/venv/bin/activate' ~/.bashrc || echo '. ~/venv/bin/activate; cd ~/rollout-service' >> ~/.bashrc
  # The head needs vLLM too: the driver checks the engine's arguments against it.
  - cd ~/rollout-service && ~/venv/bin/pip install --quiet -c requirements/constraints.txt -e '.[vllm]'
head_setup_commands:
  - ~/venv/bin/pip install --quiet boto3  # For the autoscaler.

# Ray's default command binds the dashboard to all interfaces. `ray dashboard` reaches loopback through SSH.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
