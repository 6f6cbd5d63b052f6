"""Requests' rules on the host: each one prepared alone, then joined into a batch, then applied to its results."""
