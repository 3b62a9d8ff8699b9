"""The private names of torch, tensordict and TorchRL that tdrl relies on."""
