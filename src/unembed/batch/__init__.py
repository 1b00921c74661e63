"""Batches: reading tables and rows, and resuming a run that was stopped."""
