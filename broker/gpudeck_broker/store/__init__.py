"""What the broker keeps on disk: the database, logs and staged files."""
