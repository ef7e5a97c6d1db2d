"""Who the clients are, and how each one's environment is made."""
