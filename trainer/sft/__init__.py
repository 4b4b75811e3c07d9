"""Supervised fine-tuning on conversations, with the learner and the checkpoints of reinforcement learning."""
