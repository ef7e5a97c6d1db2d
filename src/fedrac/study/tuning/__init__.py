"""Search for better settings, and confirm the winner on fresh seeds."""
