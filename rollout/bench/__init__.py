"""The rollout benchmark."""
