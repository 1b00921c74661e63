"""The routes of `unembed ui`: the page's files, and one module for each of its views."""
