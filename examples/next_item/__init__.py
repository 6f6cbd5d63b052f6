"""Runs `build` and `train` on Amazon reviews, and studies how well a search finds the model's best items."""
