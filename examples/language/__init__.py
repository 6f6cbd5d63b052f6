"""A pretrained language model from `static_dist.models`, held to a list of names or to a JSON Schema."""
