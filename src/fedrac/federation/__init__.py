"""Algorithm 1: the coordinator, the clients, and the messages between them."""
