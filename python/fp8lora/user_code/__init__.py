"""Runs the user's tools, environments and rewards, whatever they do."""
