"""What the client and the server share of secure aggregation and differential privacy."""
