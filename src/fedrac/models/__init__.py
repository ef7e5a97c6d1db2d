"""The policy, its networks and its export. Acting needs only NumPy and safetensors."""
