"""Environments, tasks and rewards. This package imports neither torch nor Ray."""
