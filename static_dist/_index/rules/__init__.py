"""A request's rules on the host: from its filters and its boost to a value for each item, and so for each edge."""
