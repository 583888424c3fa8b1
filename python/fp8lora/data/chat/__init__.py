"""Conversations: their messages, their chat template, and which tokens are the model's."""
