"""The commands: each parses options, calls the API and hands the result to a view."""
