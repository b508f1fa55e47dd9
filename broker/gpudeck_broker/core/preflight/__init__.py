"""The preflight: whether a request is valid, and what would happen if it were submitted now.

The form, a dry run and a real submit all go through it, so they cannot disagree. The core does no
I/O, so the service drives the steps:

1. `begin` works out the request's effective settings.
2. `hosts_to_ask` and `question` say what to ask which agents. The service puts
   their answers in the draft, with the request's parents.
3. `review` adds every error and warning to the draft.
4. A dry run ends with `answer`, and a real submit with `submission.submit`.

`checks` has steps 1 and 3 and the checks of the options. `command` checks the command line, and
`hosts` checks the request against the workers and their answers. `dry_run` has step 4.
"""

from gpudeck_broker.core.preflight.checks import begin, review
from gpudeck_broker.core.preflight.dry_run import answer, hold_back
from gpudeck_broker.core.preflight.hosts import hosts_to_ask, question

__all__ = ["answer", "begin", "hold_back", "hosts_to_ask", "question", "review"]
