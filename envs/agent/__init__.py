"""The agent environment: the user's own agent runs each episode, and calls the policy through the model proxy."""
