"""The MCP server, which lets an AI agent use the queue.

main.py        serves the tools over standard input and output, and words their errors
tools.py       the table of tools, and most of their functions; bookings.py has the rest
arguments.py   each tool's arguments and their JSON schema
broker.py      the client of the broker
views.py       turns the broker's models into answers; metrics.py does so for curves and rankings
truncation.py  keeps answers small
"""
