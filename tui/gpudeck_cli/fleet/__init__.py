"""Adds hosts to the fleet and upgrades them, over ssh.

`build` packs this installation as wheels, `ssh` starts the installer of `remote` on the host, and
`add` takes that installer through its steps.
"""
