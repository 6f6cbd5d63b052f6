"""Groups of flags, and the checked values that they give."""
