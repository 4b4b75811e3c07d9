"""The task file reader of all environments, which accepts the common formats and column names."""

from envs.task_files.reader import read_tasks

__all__ = ["read_tasks"]
