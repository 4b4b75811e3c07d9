"""Rewards: extracting the answer from a completion, and grading it against the gold.

- `scorer.py`: scores a completion, with the next two steps.
- `json_answer.py`, `answer_extraction.py`: extract the answer from a JSON or a free-text completion.
- `graders.py`: scores an answer. To add a grader type, write a factory there and register it in `_GRADER_FACTORIES`.
- `exact_grader.py`: the default grader, on top of `normalization.py`, `units.py` and `decimals.py`.
- `math_pool.py`, `math_worker.py`: the subprocesses that run `latex_parser.py` and `math_equivalence.py`, with limits.
- `custom_grader.py`: runs the user's functions of `env.grader` and `env.rewards`, on an attempt of `attempt.py`.
- `signatures.py`: the arguments of those functions, which may be written for verl or TRL.
- `constant_baseline.py`: computes the rewards of constant answers.
"""
