"""What tells a user whether the kernels work, and whether a model runs on them."""
