"""Decides which Unix account a person's jobs run under, on hosts that run jobs as their owners.

The account is the one that an admin gave the person's token. Nothing in a request can change it.
"""

from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Token

PERSON_ROLES = ("admin", "user")
"""The roles of the tokens that stand for a person, who may submit jobs."""


def account_of(cluster: Cluster, owner: str, earlier: str | None = None) -> str:
    """Return the account of the person with this name.

    For someone without a token, that is the account of the `earlier` job that is being edited or
    run again, or else the name itself. Only an admin can act under such a name.
    """
    for token in cluster.tokens.values():
        if token.name == owner:
            return token.account or owner
    return earlier or owner


def person_token(cluster: Cluster, name: str) -> Token | None:
    """Return the user's or admin's token that has this name, if there is one."""
    named = (token for token in cluster.tokens.values() if token.name == name)
    return next((token for token in named if token.role in PERSON_ROLES), None)
