"""The policy backend for OpenAI-compatible endpoints."""
