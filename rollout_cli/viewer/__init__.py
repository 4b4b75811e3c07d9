"""The web UI of `rollout view`: an index of a dump's rows, an API over it, and static files."""
