"""How good the answers are: metrics against targets, the search's own error, and why a target was missed."""
