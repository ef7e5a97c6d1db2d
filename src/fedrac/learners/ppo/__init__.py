"""The learner of the paper's experiments."""
