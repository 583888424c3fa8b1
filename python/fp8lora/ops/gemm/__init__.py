"""The FP8 GEMMs, dense and grouped, and the quantizers that feed them."""
