"""What a compilation did, where the time goes, and where a NaN comes from."""
