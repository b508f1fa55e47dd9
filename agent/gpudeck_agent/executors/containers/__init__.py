"""Runs the jobs that name an image, under Podman, Docker or Apptainer."""
