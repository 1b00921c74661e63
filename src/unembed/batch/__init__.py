"""Reads a batch's rows from files and tables, and resumes a run that was interrupted."""
