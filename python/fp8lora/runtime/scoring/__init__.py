"""From tokens to their log-probs: the token batch, the head, and the scorer that joins them."""
