"""Conversion between messages and tokens, with the model's chat template."""
