"""Tensor parallelism: each rank holds some of every layer's heads and of its MLP's width."""
