"""The coding environment: tools that operate on a sandboxed workspace, and a check that computes the reward."""
