"""What ran where and when, and right of now what the forecast expects."""
