"""The Python API, which the commands and the server are thin layers on."""
