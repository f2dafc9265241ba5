"""What a device can do: the probe, the GPU catalogue and the speed estimate."""
