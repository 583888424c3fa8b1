"""Runs a declared model: binds its layers to plans, and plans to the ops."""
