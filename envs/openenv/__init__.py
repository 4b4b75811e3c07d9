"""The client for environments that OpenEnv servers host."""
