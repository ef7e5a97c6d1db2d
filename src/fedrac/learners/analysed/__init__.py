"""The learner that the paper's proofs are about, and the quantities that they bound."""
