"""The `gpudeck` command.

main.py             the entry point: finds the subcommand, runs it, and reports its errors
commands/           the subcommands, grouped as `gpudeck --help` groups them
parser.py           argument parsing; completion.py answers the Tab key
startup.py          tunes the interpreter for a quick start
connect.py          finds the broker, and starts the local one through local/
job_flags.py        the flags that describe a job; sweepfile.py reads the table of a sweep
job_refs.py         turns ids, ranges and arrays into jobs
follow.py           waits for jobs and streams their logs, through outages
output/             formats the broker's answers; terminal.py prints them safely
config_writer.py    changes settings in config.toml

For the commands that work inside a job:
remote_terminal.py  joins the user's terminal to a job's
forwarding.py       forwards a port
ssh_client.py       the settings with which ssh reaches a job
streams.py          the standard streams, for asyncio

For one command each:
doctor.py, demo/, fleet/, report/, service/
"""
