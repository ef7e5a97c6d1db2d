"""Start a run from networks that imitate the clients' present controllers."""
