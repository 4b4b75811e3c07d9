"""The policy backends. `base.py` has their interfaces. None imports Ray."""
