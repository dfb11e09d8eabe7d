"""What passes need to analyse a loop, and to build another from it."""
