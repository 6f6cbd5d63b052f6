"""Trains a small Llama-like recommender on Amazon reviews, and studies how well a search finds its best items."""
