"""Passes that do once what the data alone decide."""
