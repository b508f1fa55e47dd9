"""The preflight: whether a request is valid, and what would happen if it were submitted now.

The form, a dry run and a real submit all go through it, so they cannot disagree. The core does no
I/O, so the service drives the steps:

1. `create_draft` works out the request's effective settings.
2. `workers_to_probe` and `build_probe` say what to ask which agents. The service puts
   their answers in the draft, with the request's parents.
3. `check_draft` adds every error and warning to the draft.
4. A dry run ends with `dry_run_result`, and a real submit with `submission.submit`.

`checks` has steps 1 and 3 and the checks of the options. `command` checks the command line, and
`hosts` checks the request against the workers and their answers. `parents` and `inputs` check the
jobs that it waits for, and `multi_node` a job on several hosts. `dry_run` has step 4.
"""

from gpudeck_broker.core.preflight.checks import check_draft, create_draft
from gpudeck_broker.core.preflight.dry_run import dry_run_result, mark_hosts_waiting
from gpudeck_broker.core.preflight.hosts import build_probe, some_host_lacks_files, workers_to_probe

__all__ = [
    "build_probe",
    "check_draft",
    "create_draft",
    "dry_run_result",
    "mark_hosts_waiting",
    "some_host_lacks_files",
    "workers_to_probe",
]
