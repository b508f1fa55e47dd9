"""The `gpudeck` command. `main` is the entry point, and `commands` lists the subcommands."""
