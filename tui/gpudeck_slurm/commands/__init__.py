"""One module for each command, named after the command, with a `main(argv)` that returns its code.

The docstring of a command that uses flags.py is also the start of its `--help`. srun_outside.py is
the part of srun that needs the HTTP client, which a step starts faster without.
"""
