"""The model proxy, which serves an agent's API calls from the policy and records them as an episode."""
