"""A small continuous-batching engine for `transformers` models that computes a group's shared tokens once."""

from rollout.policy.embedded.engine import EmbeddedPolicy

__all__ = ["EmbeddedPolicy"]
