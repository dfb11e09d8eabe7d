"""What the data alone decide: evaluating it, and summarising the rows of a sum."""
