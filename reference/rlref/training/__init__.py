"""Models, rollouts, rewards and the training loops."""
