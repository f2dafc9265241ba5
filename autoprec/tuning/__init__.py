"""The search for the fastest recipe that passes."""
