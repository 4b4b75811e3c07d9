"""Quant Desk as an OpenEnv server, for `rollout serve-env`."""
