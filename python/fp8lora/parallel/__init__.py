"""A model that several ranks hold: tensor parallelism, and loading a slice for FSDP2."""
