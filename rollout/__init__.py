"""Running episodes at scale. The entry point is `rollout.service.RolloutService`."""
