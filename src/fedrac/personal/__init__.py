"""A policy for each client, fine-tuned from the federation's."""
