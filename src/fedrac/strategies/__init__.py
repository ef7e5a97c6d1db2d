"""Published methods, each written with only what a user's own strategy can use."""
