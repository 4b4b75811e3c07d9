"""The learner: forward, backward and optimizer step for any loss function, on one rank or several."""
