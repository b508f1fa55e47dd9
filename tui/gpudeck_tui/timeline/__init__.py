"""The timeline screen: what ran where and when, and what the forecast expects."""
