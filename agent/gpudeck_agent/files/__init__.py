"""The files that come with a job, and those that it leaves."""
