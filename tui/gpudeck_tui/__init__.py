"""The cockpit, gpudeck's terminal user interface. app.py is the place to start reading.

app.py            the Textual application, which opens the screens
feed/             the cockpit's copy of the broker's state, and what keeps that copy current
actions.py        what the user can do to jobs, and the keys for it

The screens:
dashboard/        the main screen: the queue, the workers and the logs
job/, worker/     one job, or one host, in full
logs/             the log pane, and a log on a screen of its own
submit/           the form that submits, reruns and edits a job
experiments/      training curves, and the leaderboard of a sweep
timeline/         what ran where and when, the forecast, and bookings
help.py           the help dialog and the command palette
notify_dialog.py  the dialog that sets a person's notification URL

What the screens share:
widgets/          panes, pages, dialogs, charts and meters
text.py           clips, joins and wraps lines of text
theme.py          the colours, and how each job state looks
notifications.py  the toasts about jobs that have ended
preferences.py    the display choices that are saved
terminal.py       hands the terminal to `gpudeck attach` or `gpudeck exec`
"""
