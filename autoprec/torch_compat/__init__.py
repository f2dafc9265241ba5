"""Every patch of torch, and every private name of it."""
