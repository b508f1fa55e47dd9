"""The cockpit, gpudeck's terminal user interface. `app` is the place to start reading."""
