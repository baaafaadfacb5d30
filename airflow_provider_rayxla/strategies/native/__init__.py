"""PyTorch's own DDP and FSDP, for the devices `cpu` and `gpu`."""
