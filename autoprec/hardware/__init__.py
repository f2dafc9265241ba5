"""What a real device, or a GPU from the catalogue, supports."""
