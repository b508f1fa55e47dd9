"""The one preflight, for the form, a dry run and a real submit.

The service calls these in order, and asks the agents between `question` and `review`.
"""

from gpudeck_broker.core.preflight.answer import answer, hold_back, stand_in
from gpudeck_broker.core.preflight.checks import begin, review
from gpudeck_broker.core.preflight.files import hosts_to_ask, question

__all__ = ["answer", "begin", "hold_back", "hosts_to_ask", "question", "review", "stand_in"]
