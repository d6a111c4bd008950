"""HOST:PORT, with an IPv6 address in brackets."""

import ipaddress
import re

LOOPBACK = "127.0.0.1"
_ENDPOINT = re.compile(r"(?:([\w.-]+)|\[([\w:.%]+)\]):([0-9]{1,5})", re.ASCII)


def parsed(endpoint: str) -> tuple[str, int]:
    found = _ENDPOINT.fullmatch(endpoint)
    if not found or int(found[3]) >= 1 << 16:
        raise ValueError(f"{endpoint!r} is not a HOST:PORT, such as node-1:6174 or [::1]:6174")
    host = found[1] or found[2]
    return LOOPBACK if host == "localhost" else host, int(found[3])


def check_host(host: str) -> None:
    if not _ENDPOINT.fullmatch(joined(host, 0)) or (":" in host and not is_numeric(host)):
        raise ValueError(f"{host!r} is not a host's name or address, such as node-1 or fd00::1")


def joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_wildcard(host: str) -> bool:
    return is_numeric(host) and ipaddress.ip_address(host).is_unspecified


def is_loopback(host: str) -> bool:
    return host == "localhost" or (is_numeric(host) and ipaddress.ip_address(host).is_loopback)
