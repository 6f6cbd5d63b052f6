"""Requests to answers on the host."""
