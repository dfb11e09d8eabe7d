"""What is known of the back end, and how long a program would take on it."""
