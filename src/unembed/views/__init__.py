"""Pictures for the terminal and records for other programs."""
