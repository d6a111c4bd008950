"""A job's secrets: the token that every call carries, and the key that encrypts its traffic."""

import os
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from headrace.core.errors import JobError
from headrace.core.files import write_once

SERVER_NAME = "headrace"  # In every certificate. A job trusts only its own, on whichever host.


@dataclass(frozen=True)
class Credentials:
    token_file: Path  # The files `tls.key` and `tls.crt` are beside it.
    tls: bool | None = None  # None means wherever the endpoint is not on loopback.
    server_name: str = SERVER_NAME

    @cached_property
    def token(self) -> str:
        if not (token := self.token_file.read_text().strip()):
            raise JobError(f"{self.token_file} holds no token; delete it to get a new one")
        return token

    @property
    def key(self) -> bytes:
        return self.token_file.with_name("tls.key").read_bytes()

    @property
    def certificate(self) -> bytes:
        return self.token_file.with_name("tls.crt").read_bytes()

    def create(self) -> None:
        """Make whichever files are missing. Processes that do so at once agree on them."""
        folder = self.token_file.parent
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_once(self.token_file, secrets.token_hex(32), synced=True)
            if self.tls is not False and not (folder / "tls.crt").exists():
                _create_certificate(folder)
        except OSError as error:
            raise JobError(f"cannot write credentials in {folder}: {error.strerror}") from None


def user_credentials() -> Credentials:
    """Those of processes that are started by hand, which belong to no job's folder."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "headrace")
    credentials = Credentials(folder / "token")
    credentials.create()
    return credentials


def _create_certificate(folder: Path) -> None:
    from cryptography import x509  # Slow to import, and needless on one host.
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    pem, fresh = serialization.Encoding.PEM, ec.generate_private_key(ec.SECP256R1())
    text = fresh.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_once(folder / "tls.key", text, synced=True)
    key = serialization.load_pem_private_key((folder / "tls.key").read_bytes(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)

    # It is valid for ever, so that neither a host's clock nor a long job can lock the job out.
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, SERVER_NAME)])
    span = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *span)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    write_once(folder / "tls.crt", certificate.public_bytes(pem), synced=True)
