"""Scoring a model on held-out tasks. `rollout.evaluation.evaluate.evaluate` is the entry point."""
