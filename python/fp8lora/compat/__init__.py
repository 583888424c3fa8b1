"""TRL's fields and arguments: which mean the same here, and which we lack."""
