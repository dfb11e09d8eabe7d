"""What a function reads besides its arguments, and noticing when that changes."""
