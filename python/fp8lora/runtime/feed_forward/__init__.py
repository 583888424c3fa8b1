"""The part of a layer that takes each token alone: a gated MLP, or a mixture of experts."""
