"""Playing episodes on any batch, and the `EnvBase` around that."""
