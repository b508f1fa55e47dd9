"""The far end of `fleet add`. It runs from wheels, before anything is installed, and so imports
only the standard library and what `Build.starters` holds."""

MARK = "gpudeck-answer:"
