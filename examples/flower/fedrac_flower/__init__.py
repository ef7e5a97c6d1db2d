"""fedrac as a Flower app."""
