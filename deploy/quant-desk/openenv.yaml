spec_version: 1
name: quant_desk
version: 0.1.0
type: space
runtime: fastapi
port: 8000
# `execution` is omitted: it requires a build context inside this directory, but the context is the repository root.
validation:
  reward:
    range: [0.0, 1.0]
    oracle_tolerance: 0.0
    floor_margin: 0.5
  resources:
    cpu: 1.0
    memory_mb: 512
    disk_mb: 512
    episode_timeout_s: 60.0
  task_distribution:
    generator_seed: 0
  capabilities:
    verifier:
      kind: reward_channel
    task_api: true
    declared_task_count:
      train: 36
  types:
    tags: [reasoning]
