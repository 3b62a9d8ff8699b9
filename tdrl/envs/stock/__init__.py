"""TorchRL's own envs and transforms: reading them, and saving their state."""
