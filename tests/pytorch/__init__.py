"""The Python package against real shards, with plain torch.optim as the reference."""
