"""Sampling: a strategy that draws its continuations, and the random numbers that it needs."""
