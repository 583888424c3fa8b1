"""What a run will take of each GPU, from its model's config alone."""
