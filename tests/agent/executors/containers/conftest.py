from tests.support.containers import apptainer, engine, podman  # noqa: F401
