"""Scoring: the scores that a search would give to IDs that the caller names."""
