"""`transformers` models that run on token trees, for both the embedded engine and the learner."""
