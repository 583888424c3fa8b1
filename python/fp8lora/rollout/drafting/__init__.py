"""Guesses at a sequence's next tokens, which save steps and change none. Nothing imports vLLM."""
