"""Quant Desk: compute one value from a short problem, and return it as a JSON object or in free text."""

from envs.quant_desk.environment import SYSTEM_PROMPT, QuantDesk, score_completion
from envs.quant_desk.generator import generate_tasks
from envs.quant_desk.prepare import prepare_task

__all__ = ["SYSTEM_PROMPT", "QuantDesk", "generate_tasks", "prepare_task", "score_completion"]
