"""Auditing a real run against fp32, and repairing it as it goes."""
