"""The records that calls return. They hold plain data, and know nothing of models or views."""
