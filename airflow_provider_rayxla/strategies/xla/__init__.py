"""DDP and FSDP on XLA devices, and the Ray Train backend that starts them."""
