"""Every private name and every patch of Lightning, PyTorch, torch-xla and Ray, each with its reason."""
