"""Declares every setting once, for the command line, presets, batch rows and the API."""
