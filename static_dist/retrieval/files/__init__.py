"""Files of requests and of answers, in JSON Lines."""
