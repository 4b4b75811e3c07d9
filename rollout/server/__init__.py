"""The rollout service over HTTP, for a trainer in another process or on another machine."""
