"""Who may use a server: the holders of its keys, or with none, programs on this machine but no web page."""

import hashlib
import re
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from akvjax.errors import InputError
from akvjax.serving.settings import Settings

# A page can point its own name at this machine, and then reach it as its own origin. It cannot do so with these.
_FIXED_HOST = re.compile(r"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?", re.IGNORECASE)


class Access:
    def __init__(self, settings: Settings) -> None:
        # Digests are compared, so that the time which that takes says nothing about a key.
        self._tenants = {_digest(key): number for number, key in enumerate(settings.keys, 1)}
        self._any_host, self._own_host = settings.allow_unauthenticated, settings.host.lower()

    def tenant(self, headers: Headers) -> int:
        """The number of the request's key, from 1, or 0 if the server has none. Raises the refusal."""
        if self._tenants:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and (number := self._tenants.get(_digest(key.strip()))):
                return number
            remedy = "The API key is missing or wrong. Send it as the header Authorization: Bearer KEY."
            raise HTTPException(401, remedy, {"WWW-Authenticate": "Bearer"})
        # A browser writes these itself. It says "none" of an address that the user typed.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise HTTPException(403, "A web page may not use a server that has no key. Start it with --api-key.")
        host = headers.get("host", "localhost")
        if not (self._any_host or _FIXED_HOST.fullmatch(host) or host.lower().partition(":")[0] == self._own_host):
            remedy = "Use localhost or an address, or start it with --api-key or --allow-unauthenticated"
            raise HTTPException(403, f"A server that has no key does not answer to the name {host!r:.80}. {remedy}.")
        return 0


def require_guarded(settings: Settings, address: str) -> None:
    """Refuse to listen where other machines could connect unchecked. `address` is the one that the host stands for."""
    if not (settings.keys or settings.allow_unauthenticated or ip_address(address).is_loopback):
        raise InputError(
            f"Other machines can reach {settings.host!r}, and the server has no key. Give --api-key, or if the network "
            "keeps strangers out, --allow-unauthenticated."
        )


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
