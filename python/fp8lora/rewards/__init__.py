"""Reward functions: calling them, the built-in `accuracy`, and reward models."""
