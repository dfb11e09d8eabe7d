"""The measured time and memory of each of the user's lines."""
