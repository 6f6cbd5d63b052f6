"""A pretrained language model in plain JAX, held to a list of names or to a JSON Schema."""
