"""What the members of one fit know and strangers do not: a secret and, for TLS, a certificate."""

from __future__ import annotations

import datetime
import hmac
import secrets
import ssl
import tempfile
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Credentials:
    """Made once per fit and pickled to its tasks. `repr` shows none of it."""

    secret: bytes = field(repr=False)
    certificate: bytes | None = field(default=None, repr=False)
    encrypted_key: bytes = field(default=b"", repr=False)

    @classmethod
    def create(cls, tls: bool = False) -> Credentials:
        secret = secrets.token_bytes(32)
        return cls(secret, *_self_signed(_key_password(secret))) if tls else cls(secret)

    @property
    def tls(self) -> bool:
        return self.certificate is not None

    def proof(self, transcript: bytes) -> bytes:
        """32 bytes that only a holder of the secret can give for this transcript."""
        return hmac.digest(self.secret, transcript, "sha256")

    def tls_context(self, server: bool) -> ssl.SSLContext:
        """A TLS 1.3 context that presents, or trusts, this fit's certificate and no other."""
        assert self.certificate is not None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        if server:
            context.num_tickets = 0  # Nothing resumes, and a ticket would make an idle socket look readable.
            with tempfile.NamedTemporaryFile() as pem:  # `ssl` reads keys only from files, hence the encryption.
                pem.write(self.certificate + self.encrypted_key)
                pem.flush()
                context.load_cert_chain(pem.name, password=_key_password(self.secret))
        else:
            context.check_hostname = False  # Any host of the fit may present the certificate.
            context.load_verify_locations(cadata=self.certificate.decode())
        return context


def _key_password(secret: bytes) -> bytes:
    return hmac.digest(secret, b"key password", "sha256").hex().encode()


def _self_signed(password: bytes) -> tuple[bytes, bytes]:
    """A new certificate and its encrypted key, as PEM."""
    # Imported here because only the driver of an encrypted fit needs them.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "distnn")])
    now = datetime.datetime.now(datetime.timezone.utc)
    margin = datetime.timedelta(days=3650)  # The key dies with the fit, so dates could only trip over a wrong clock.
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - margin)
        .not_valid_after(now + margin)
        .sign(key, hashes.SHA256())
    )
    pem, encryption = serialization.Encoding.PEM, serialization.BestAvailableEncryption(password)
    return certificate.public_bytes(pem), key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption)
