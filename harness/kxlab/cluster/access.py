"""Validates scheduler addresses. Anyone who can connect to a Dask cluster can run code on it."""

from importlib.util import find_spec
from ipaddress import ip_address
from urllib.parse import urlsplit

lazy from distributed import Security

from kxlab.errors import HostError, InputError
from kxlab.workloads.options import read_timeout_variable

_ADDRESS_HINT = "Write tls://HOST:PORT, or tcp://127.0.0.1:PORT for a cluster on this machine."
_CERTIFICATES_HINT = (
    "Set distributed.comm.tls.ca-file, .client.cert and .client.key in Dask's configuration."
)


def validate_scheduler(scheduler: str) -> None:
    """Raise for an invalid `scheduler` or missing certificates, without opening a connection."""
    address = normalize_address(scheduler)
    get_cluster_timeout()
    if not find_spec("distributed"):
        raise HostError("--scheduler needs Dask", "Install kxlab with its extra: kxlab[dask].")
    load_security(address)


def normalize_address(text: str) -> str:
    """`text` in Dask's address format. Raises InputError unless it is TLS or loopback."""
    text = text.strip()
    try:
        url = urlsplit(text if "://" in text else f"tcp://{text}")
        has_extra_parts = url.path.strip("/") or url.query or url.fragment or "@" in url.netloc
        if url.scheme not in ("tcp", "tls") or not url.hostname or not url.port or has_extra_parts:
            raise ValueError
    except ValueError:
        raise InputError(
            f"{text!r} is not the address of a Dask scheduler", _ADDRESS_HINT
        ) from None
    if url.scheme == "tcp" and not _is_loopback(url.hostname):
        raise InputError(
            f"{text} is not encrypted, and anyone who reaches it can run code on the cluster",
            _ADDRESS_HINT,
        )
    return f"{url.scheme}://{url.netloc.lower()}"


def _is_loopback(host: str) -> bool:
    # `host` is not resolved: it could resolve to another address by the time that Dask connects.
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def load_security(address: str) -> Security:
    """The client's certificates, from Dask's own configuration."""
    try:
        security = Security()  # type: ignore[no-untyped-call]
        ssl_context = security.get_connection_args("client")["ssl_context"]  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load Dask's certificates: {error}", _CERTIFICATES_HINT) from error
    if address.startswith("tls:") and not ssl_context:
        raise InputError(f"{address} needs certificates, and Dask has none", _CERTIFICATES_HINT)
    return security


def get_cluster_timeout() -> int:
    """Seconds without a reply after which a scheduler, a worker or the client counts as lost."""
    return read_timeout_variable("KXLAB_CLUSTER_PATIENCE", 60)
