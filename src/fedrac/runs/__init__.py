"""Start, resume, serve, check and evaluate a run."""
