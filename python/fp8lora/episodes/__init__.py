"""Rollouts of several turns, between which the model's calls go to the user's functions."""
