"""The passes that turn a captured program into one with a cheaper derivative."""
