"""An error as its cause, and then what to do next."""

import json

from gpudeck.ansi import strip_controls
from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck_mcp.bounds import clip

_MOST_CHARS = 2000
_MOST_OFFERS = 5
_NEXT = {
    401: "Ask the user to run `gpudeck login URL` or to set GPUDECK_TOKEN for this server, and "
    "then to restart it.",
    403: "This token may not do that, so do not try again; ask the user.",
    404: "Call list for the jobs that exist, or workers for the hosts.",
    409: "Call status or workers to see how things stand now.",
    413: "Send less, and call again.",
    422: "Change the arguments and call again.",
}
_OUTAGE = (
    "Try again in a moment, and call list before you repeat a submit. If it lasts, ask the user "
    "to run `gpudeck doctor`."
)


def advice(error: GpudeckError) -> str:
    cause = clip(strip_controls(str(error)), _MOST_CHARS)
    if isinstance(error, Unreachable):
        return f"{cause} {_OUTAGE}"
    if not isinstance(error, Refused):
        return cause
    offers = [offer for problem in error.problems for offer in problem.offers][:_MOST_OFFERS]
    ways = [f"- {offer.label}: set {clip(json.dumps(offer.changes), 300)}" for offer in offers]
    step = _NEXT.get(error.status, "Ask the user to run `gpudeck doctor`.")
    return "\n".join([f"{cause} {step}", *ways])
