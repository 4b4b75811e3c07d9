"""From tasks to micro-batches: task sampling, the rollout buffer, training samples and packing."""
