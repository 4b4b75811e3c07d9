"""Loss functions. `base.py` has the interface, and `grpo.py` builds the one that the settings select."""
