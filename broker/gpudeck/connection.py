"""Decides which broker to talk to, and with which token.

An argument beats an environment variable, which beats the config file.
"""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from gpudeck.config import ConfigFile
from gpudeck.errors import GpudeckError, Unreachable
from gpudeck.home import Home

DEFAULT_PORT = 8787
USER_HEADER = "X-Gpudeck-User"
# On every answer, so that a client can tell the broker from another program on its port.
VERSION_HEADER = "X-Gpudeck-Version"
JOINED_PHRASE = "has joined the broker"
"""What an agent logs once the broker accepts it. The installer waits for these words."""
CA_CERT_VARIABLE = "GPUDECK_CA_CERT"
"""Holds certificates to trust, as PEM text. A job gets it, as it may not see its agent's file."""
_CERTIFICATE = r"(?s)-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----"
_SHORTEST_TOKEN_SOUGHT = 12


@dataclass(frozen=True)
class Connection:
    """The address of a broker and its standbys, with the credentials for them."""

    urls: tuple[str, ...]
    token: str | None = field(default=None, repr=False)
    ca_file: str | None = None

    @classmethod
    def find(
        cls,
        url: str | None = None,
        token: str | None = None,
        ca_file: str | None = None,
        home: Home | None = None,
    ) -> Self:
        """Fill in whatever is not given. With no URL anywhere, use this home's own broker."""
        home = home or Home.find()
        config = ConfigFile.read(home.config_file).values
        url = url or configured_url(home)
        token = token or os.environ.get("GPUDECK_TOKEN") or config.get("token")
        ca_file = ca_file or os.environ.get("GPUDECK_CA_FILE") or config.get("ca_file")
        local = local_url(home)
        url = url or local
        if not url:
            raise Unreachable("No broker is set up; run `gpudeck up`, or set GPUDECK_URL.")
        urls = parse_urls(url)
        # The admin token is only ever sent to the broker that it belongs to.
        if not token and urls == (local,):
            token = _read(home.admin_token_file)
        if urls == (local,):
            ca_file = _local_address(home).get("ca_file") or ca_file
        return cls(urls, _checked_token(token), ca_file)


def read_certificates(broker: Connection) -> str | None:
    """Return the certificates of the CA file alone, in case that file holds the key as well."""
    if not broker.ca_file:
        return None
    text = Path(os.path.expanduser(broker.ca_file)).read_text(errors="replace")
    return "\n".join(re.findall(_CERTIFICATE, text)) + "\n"


def configured_url(home: Home) -> str | None:
    """Return the URL that the user has set, if any."""
    return os.environ.get("GPUDECK_URL") or ConfigFile.read(home.config_file).values.get("url")


def local_url(home: Home) -> str | None:
    """Return the URL on which this home's own broker last listened, if any."""
    url = _local_address(home).get("url")
    return str(url) if url else None


def _local_address(home: Home) -> dict[str, Any]:
    """Return what this home's own broker wrote: its URL, and its certificate if self-signed."""
    try:
        return dict(json.loads(_read(home.address_file) or ""))
    except (ValueError, TypeError):
        return {}


def parse_urls(text: str) -> tuple[str, ...]:
    """Split a list of brokers at its commas, adding the default scheme and port to bare names."""
    parts = [part.strip() for part in text.split(",") if part.strip()]
    return tuple(map(_parse_url, parts or [text]))


def _parse_url(text: str) -> str:
    url = text.rstrip("/") if "://" in text else f"http://{text.rstrip('/')}"
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or " " in url or not url.isprintable():
        raise GpudeckError(f"{text!r} is not a broker's URL; write it like http://host:8787.")
    return url if "://" in text or parts.port else f"{url}:{DEFAULT_PORT}"


def _checked_token(token: str | None) -> str | None:
    token = token.strip() if token else None
    if token and not (token.isascii() and token.isprintable()):
        raise GpudeckError("The token contains invalid characters; paste it again.")
    return token


def _read(path: Path) -> str | None:
    try:
        return path.read_text().strip()
    except OSError:
        return None


def reveals_token(value: str, token: str | None) -> bool:
    """Tell whether a value holds the token. A short token would be found in anything."""
    if not token:
        return False
    return token in value if len(token) >= _SHORTEST_TOKEN_SOUGHT else token == value.strip()
