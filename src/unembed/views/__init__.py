"""Renders results: for a terminal, as a figure in a file, or as JSON and CSV."""
