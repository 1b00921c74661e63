"""Chat messages, chat templates and session files."""
