"""GRPO training on the stream of groups. Start reading at `trainer/loop.py`."""
