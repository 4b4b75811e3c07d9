"""On-policy distillation: a teacher's log-probabilities of the sampled tokens. `opening.py` creates the teacher."""
