"""A home's own certificate authority. Only its guests trust it, and it signs only for the hosts of their secrets.

Every guest trusts it from its template on, since a program reads its authorities once, and a secret may come later.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
from datetime import UTC, datetime, timedelta
from typing import Any

from zeish_kernel.base.home import Home

_CERTIFICATE = "-----BEGIN CERTIFICATE-----"


def load(home: Home) -> str:
    """Its key and its certificate, which are made at the first use."""
    path = home.folder("authority") / "ca.pem"
    if not path.exists():
        draft = path.with_name(os.urandom(8).hex())
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(_signed(None, f"zeish-kernel {draft.name}"))
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    return path.read_text()


def certificate(authority: str) -> str:
    """Without the key."""
    return _CERTIFICATE + authority.partition(_CERTIFICATE)[2]


def issue(authority: str, name: str) -> str:
    """A server's key and certificate."""
    return _signed(authority.encode(), name)


def _signed(authority: bytes | None, name: str) -> str:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now, is_root = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC), not authority
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name[-64:])])
    signer: Any = serialization.load_pem_private_key(authority, None) if authority else key
    issuer = x509.load_pem_x509_certificate(authority).subject if authority else subject
    draft = (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime(2020, 1, 1, tzinfo=UTC))  # a guest's clock is its own
        .not_valid_after(now + timedelta(days=36500))
        .add_extension(x509.BasicConstraints(is_root, None), critical=True)
        .add_extension(
            x509.KeyUsage(True, False, False, False, False, is_root, is_root, False, False), critical=True
        )
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )
    if authority:
        names: list[x509.GeneralName] = [x509.DNSName(name)]
        names += [x509.IPAddress(ipaddress.ip_address("127.0.0.1"))] * (name == "localhost")
        draft = draft.add_extension(x509.SubjectAlternativeName(names), critical=False)
        draft = draft.add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), critical=False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    return (private + draft.sign(signer, hashes.SHA256()).public_bytes(pem)).decode()
