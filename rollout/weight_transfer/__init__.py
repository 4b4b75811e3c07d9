"""Weight sync from a trainer to the policy replicas. `base.py` has the interface."""
