"""The part of `fleet add` that runs on the host.

This package runs from wheels before anything is installed, and so imports only the standard library
and what `Build.bootstrap_wheels` holds.
"""

# Marks the installer's answers among whatever else a login prints.
ANSWER_PREFIX = "gpudeck-answer:"
