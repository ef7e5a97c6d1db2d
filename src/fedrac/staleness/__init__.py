"""Go on without the slowest clients, and count their changes in a later round."""
