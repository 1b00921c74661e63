"""The decoder: one torch module for every family."""
