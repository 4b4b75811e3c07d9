"""Sandboxed workspaces and their checks, which the coding and agent environments share."""
