from cinevox_api.routes.keys import revoke_key
from cinevox_services.keys import Credential, add_key, get_grants, set_first_key


def start_with_key(backend, secret):
    """Return the secrets that are valid after a startup with `secret` as the first admin key."""
    with backend.database.begin_write() as session:
        set_first_key(session, secret)
        grants = get_grants(session, set(map(Credential, "abc")))
    return {credential.secret for credential, grant in grants.items() if grant}


def test_revoked_first_key_stays_invalid_and_replaced_key_is_reusable(backend):
    with backend.database.begin_write() as session:
        add_key(session, "second admin", "admin", "other")
    assert [start_with_key(backend, secret) for secret in "aba"] == [{"a"}, {"b"}, {"a"}]
    revoke_key(backend, "key_first")
    valid_secrets = [start_with_key(backend, secret) for secret in "abaca"]
    assert valid_secrets == [set(), {"b"}, {"b"}, {"c"}, {"c"}]
    revoke_key(backend, "key_first")
    assert [start_with_key(backend, secret) for secret in "bca"] == [{"b"}] * 3
