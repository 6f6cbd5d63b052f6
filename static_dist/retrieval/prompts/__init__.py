"""From a request's text, chat, history or candidates to the model's tokens."""
