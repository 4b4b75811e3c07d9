"""The functions of `env.rewards`: their application to a finished group, and the LLM judge."""
