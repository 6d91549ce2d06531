"""API keys. Only their hashes are stored."""

import hashlib
import hmac
import logging
import secrets
from dataclasses import dataclass

from sqlalchemy import BindParameter, bindparam, delete, select, update
from sqlalchemy.orm import Session

from cinevox_services.db.clock import CurrentTime
from cinevox_services.db.models import ApiKey, SignInToken, generate_id
from cinevox_services.errors import ForbiddenError, UnauthorizedError

_log = logging.getLogger(__name__)

ROLES = ("read", "write", "admin")
TOKEN_PREFIX = "cvx-once_"
_FIRST_KEY_ID = "key_first"
_TOKEN_TTL_SECONDS = 24 * 3600
_HASHES: BindParameter[list[str]] = bindparam("hashes", expanding=True)
_ACTIVE_KEYS = select(ApiKey.id, ApiKey.role, ApiKey.sha256, ApiKey.cookie_sha256).where(
    ApiKey.sha256.in_(_HASHES) | ApiKey.cookie_sha256.in_(_HASHES), ApiKey.revoked_at.is_(None)
)


@dataclass(frozen=True)
class Grant:
    key_id: str
    role: str


@dataclass(frozen=True)
class Credential:
    secret: str
    is_cookie: bool = False

    def require_role(self, role: str, grant: Grant | None) -> Grant:
        """Return `grant`, which is None for an invalid key. Raises unless it includes `role`."""
        if grant is None and self.is_cookie:
            raise UnauthorizedError("You are signed out, or your key has been revoked. Sign in.")
        if grant is None:
            raise UnauthorizedError("The key is unknown or has been revoked.")
        if ROLES.index(grant.role) < ROLES.index(role):
            raise ForbiddenError(f"This requires the role `{role}`; the key has `{grant.role}`.")
        return grant


def generate_secret() -> str:
    return f"cvx_{secrets.token_urlsafe(32)}"


def add_key(session: Session, name: str, role: str, secret: str, id: str | None = None) -> ApiKey:
    key = ApiKey(id=id or generate_id("key"), name=name, role=role, sha256=_hash_secret(secret))
    key.cookie_sha256 = _hash_secret(derive_cookie(secret))
    session.add(key)
    session.flush()
    return key


def set_first_key(session: Session, secret: str) -> None:
    """Make `secret` the first admin key, replacing the previous one. Revocation is permanent."""
    if key := session.scalar(select(ApiKey).filter_by(sha256=_hash_secret(secret))):
        if key.revoked_at is not None:
            _log.warning("The configured API key (%s) is revoked. Set CINEVOX_API_KEY.", key.id)
        return
    session.execute(delete(ApiKey).filter_by(id=_FIRST_KEY_ID, revoked_at=None))
    # A revoked key keeps its row under a new id, so that its hash is recognized at later starts.
    session.execute(update(ApiKey).filter_by(id=_FIRST_KEY_ID).values(id=generate_id("key")))
    add_key(session, "first admin", "admin", secret, _FIRST_KEY_ID)


def get_grants(session: Session, credentials: set[Credential]) -> dict[Credential, Grant | None]:
    hashes = {credential: _hash_secret(credential.secret) for credential in credentials}
    grants: dict[tuple[str, bool], Grant] = {}
    rows = session.execute(_ACTIVE_KEYS, {"hashes": list(hashes.values())})
    for id, role, key_hash, cookie_hash in rows:
        grants |= {(key_hash, False): Grant(id, role), (cookie_hash, True): Grant(id, "read")}
    return {key: grants.get((digest, key.is_cookie)) for key, digest in hashes.items()}


def derive_cookie(secret: str) -> str:
    """Derive the cookie by a one-way function, because browsers send it to every port of a host."""
    return hmac.new(secret.encode(), b"cookie", "sha256").hexdigest()


def create_sign_in_token(session: Session) -> str:
    """Create a single-use token, and invalidate any unused one."""
    token = TOKEN_PREFIX + secrets.token_urlsafe(24)
    session.execute(delete(SignInToken))
    session.add(
        SignInToken(sha256=_hash_secret(token), expires_at=CurrentTime() + _TOKEN_TTL_SECONDS)
    )
    return token


def redeem_sign_in_token(session: Session, token: str) -> str:
    """Consume `token`, and return the secret of a new key with the role `write`."""
    is_valid = (SignInToken.sha256 == _hash_secret(token)) & (
        SignInToken.expires_at > CurrentTime()
    )
    if session.scalar(delete(SignInToken).where(is_valid).returning(SignInToken.sha256)) is None:
        raise UnauthorizedError("The link has been used or has expired. Sign in with a key.")
    secret = generate_secret()
    add_key(session, "browser", "write", secret)
    return secret


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
