"""What a compilation did, as JSON data, and the static views of that."""
