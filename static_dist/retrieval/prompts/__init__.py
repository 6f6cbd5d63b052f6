"""From a request's text, chat or history to the model's tokens."""
