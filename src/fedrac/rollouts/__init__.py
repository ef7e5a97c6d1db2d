"""Step a policy in an environment, by the plain path or a fast one."""
