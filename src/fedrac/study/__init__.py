"""Many runs that share their seeds, and what can be concluded from them."""
