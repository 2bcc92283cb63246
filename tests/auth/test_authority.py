import base64
import json
import string

import jwt
import pytest

from slotwise import limits
from slotwise.auth import authority as authority_module
from slotwise.auth import store as store_module
from slotwise.auth.admin_token import ensure_admin_token
from slotwise.auth.authority import Authority
from slotwise.auth.grant import Subject, Terms
from slotwise.auth.store import GrantStore
from slotwise.errors import Forbidden, InvalidInput, NotFound, QueueFull, TooLarge, Unauthenticated
from slotwise.structs import convert

DAY = 86_400


def terms(*capabilities, **fields):
    return Terms(subject=Subject("human", "a"), capabilities=capabilities or ("inference",), **fields)


def refusal(authority, token):
    with pytest.raises(Unauthenticated) as caught:
        authority.verify(token)
    return caught.value.code


def encoded(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).rstrip(b"=").decode()


def current_key(data_dir):
    store = GrantStore(data_dir)
    try:
        return next(key for key in store.keys().values() if key.private)
    finally:
        store.close()


def test_a_token_is_a_standard_jwt_that_states_its_terms(authority, other, tmp_path):
    grant, token = authority.issue(terms(tenant_id="t", resources=("team",), max_priority=5))
    claims = jwt.decode(token, current_key(tmp_path).verifier, ["EdDSA"], options={"verify_iat": False})
    assert claims["jti"] == grant.grant_id
    assert (claims["sub"], claims["tenant_id"], claims["capabilities"]) == ("human:a", "t", ["inference"])
    caller = other.verify(token).caller
    assert (caller.tenant_id, caller.owner_id, caller.max_priority) == ("t", "human:a", 5)
    assert (caller.covers("team/gpu"), caller.covers("teammate")) == (True, False)


def test_only_the_signed_spelling_of_a_token_is_accepted(authority, tmp_path):
    grant, token = authority.issue(terms())
    header, payload, signature = token.split(".")
    wider = encoded(jwt.decode(token, options={"verify_signature": False}) | {"capabilities": ["admin"]})
    claims = {"jti": grant.grant_id, "exp": 2**40}
    with Authority(tmp_path / "elsewhere") as stranger:
        foreign = stranger.issue(terms()).token
    damaged = [
        f"{header}.{wider}.{signature}",
        f"{encoded({'alg': 'none', 'kid': grant.key_id})}.{payload}.",
        jwt.encode(claims, current_key(tmp_path).public, "HS256", {"kid": grant.key_id}),
        f"{encoded({'alg': 'EdDSA', 'kid': ['x']})}.{payload}.{signature}",
        foreign,
        token[:-10],
        token + "==",
        token + "é",
        "",
        *(token[:-1] + last for last in string.ascii_letters if last != token[-1]),
    ]
    assert authority.verify(token) == grant
    assert {refusal(authority, token) for token in damaged} == {"invalid_grant"}


def test_a_cached_verdict_still_follows_the_clock(authority, clock):
    _, token = authority.issue(terms(ttl_seconds=10, not_before_ms=authority.now_ms() + 5_000))
    assert refusal(authority, token) == "grant_pending"
    clock.now += 14.9
    authority.verify(token)
    clock.now += 0.11
    assert refusal(authority, token) == "grant_expired"


def test_revocation_takes_descendants_and_reaches_other_processes_within_a_second(authority, other, clock):
    parent, sibling = authority.issue(terms()), authority.issue(terms())
    child = authority.issue(terms(), parent=parent.grant)
    grandchild = authority.issue(terms(), parent=child.grant)
    for judge in (authority, other):
        judge.verify(grandchild.token)
    authority.revoke(parent.grant.grant_id)
    assert refusal(authority, grandchild.token) == "grant_revoked"
    clock.now += 0.5
    assert {refusal(other, issued.token) for issued in (parent, child, grandchild)} == {"grant_revoked"}
    assert other.verify(sibling.token)
    with pytest.raises(NotFound):
        authority.revoke("x" * 1000)


@pytest.mark.parametrize(
    ("held", "asked"),
    [
        (terms("inference"), terms("inference", "admission")),
        (terms("job:run"), terms("job:run:process")),
        (terms("admin", tenant_id="t"), terms("job:run:process")),
        (terms("admin", tenant_id="t"), terms("admin", tenant_id="default")),
        (terms(application_id="a"), terms(application_id="b")),
        (terms(resources=("team/a",)), terms(resources=("team",))),
        (terms(resources=("team",)), terms(resources=("teammate",))),
        (terms(max_priority="batch"), terms(max_priority=0)),
        (terms(max_priority=10), terms(max_priority=11)),
        (terms(max_priority=10**6), terms(max_priority="interactive")),
        (terms(max_priority="verification"), terms(max_priority="interactive")),
        (terms(max_priority="interactive"), terms(max_priority=1)),
    ],
)
def test_a_delegated_grant_is_never_wider(authority, held, asked):
    parent = authority.issue(held).grant
    for issue in (authority.issue, authority.issue_transient):
        with pytest.raises(Forbidden, match="wider"):
            issue(asked, parent=parent)
    assert len(authority.list()["grants"]) == 1


def test_a_delegated_grant_inherits_what_it_leaves_out(authority):
    bounds = {"tenant_id": "t", "application_id": "app", "resources": ("team",), "max_priority": "batch"}
    grant = parent = authority.issue(terms(ttl_seconds=60, **bounds)).grant
    for _ in range(limits.DELEGATION_DEPTH):
        grant = authority.issue(terms(), parent=grant).grant
    assert {name: getattr(grant, name) for name in bounds} == bounds
    assert grant.expires_at_ms == parent.expires_at_ms
    with pytest.raises(Forbidden, match="deep"):
        authority.issue(terms(), parent=grant)


def test_a_transient_grant_is_stored_nowhere_and_ends_at_once(authority, other):
    parent = authority.issue(terms()).grant
    grant, token = authority.issue_transient(terms(), parent=parent, context={"unblocks": 3})
    assert authority.verify(token).context == {"unblocks": 3}
    assert len(authority.list()["grants"]) == 1
    assert refusal(other, token) == "grant_ended"
    authority.end(grant.grant_id)
    assert refusal(authority, token) == "grant_ended"
    _, token = authority.issue_transient(terms(), parent=parent)
    authority.revoke(parent.grant_id)
    assert refusal(authority, token) == "grant_revoked"


def test_rotation_interrupts_nobody_unless_it_is_given_a_grace(authority, other, clock):
    old = authority.issue(terms())
    other.verify(old.token)
    key_id = authority.rotate()
    new = authority.issue(terms())
    assert new.grant.key_id == key_id != old.grant.key_id
    assert other.verify(new.token) and other.verify(old.token)

    authority.rotate(grace_s=60)
    child, fresh = authority.issue(terms(), parent=old.grant), authority.issue(terms())
    clock.now += 59
    assert other.verify(old.token) and other.verify(child.token)
    clock.now += 2
    assert {refusal(other, issued.token) for issued in (old, new, child)} == {"grant_retired"}
    assert other.verify(fresh.token)


def test_an_old_key_cannot_speak_for_a_later_grant(authority, tmp_path):
    old = current_key(tmp_path)
    authority.rotate()
    claims = {"jti": authority.issue(terms("admin")).grant.grant_id, "exp": 2**40}
    assert refusal(authority, jwt.encode(claims, old.signer, "EdDSA", {"kid": old.key_id})) == "invalid_grant"


def test_listing_is_paged_and_expired_records_go(authority, clock, monkeypatch):
    monkeypatch.setattr(store_module, "SWEEP_BATCH", 2)
    short = [authority.issue(terms(ttl_seconds=1, tenant_id="t")).grant.grant_id for _ in range(5)]
    long = authority.issue(terms()).grant.grant_id
    first = authority.list(tenant_id="t", limit=3)
    second = authority.list(tenant_id="t", limit=3, after=first["next"])
    assert [grant["grant_id"] for grant in first["grants"] + second["grants"]] == short
    assert second["next"] is None
    clock.now += 2
    assert authority.sweep() == 5
    assert [grant["grant_id"] for grant in authority.list()["grants"]] == [long]


def test_memory_and_storage_are_bounded(authority, monkeypatch):
    monkeypatch.setattr(authority_module, "CACHED_VERDICTS", 3)
    monkeypatch.setattr(limits, "STORED_GRANTS", 5)
    issued = [authority.issue(terms()) for _ in range(8)]
    assert [authority.verify(token) for _, token in issued * 2] == [grant for grant, _ in issued * 2]
    assert len(authority._signed) <= 3 and len(authority._good_until_ms) <= 3
    with pytest.raises(QueueFull):
        authority.issue(terms(), parent=issued[0].grant)
    with pytest.raises(TooLarge):
        authority.issue(terms(resources=tuple(f"{n:0100}" for n in range(100))))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"capabilities": ["inferense"]}, "did you mean 'inference'"),
        ({"capabilities": []}, "capabilities is empty"),
        ({"ttl": 5, "ttl_second": 5}, "no field 'ttl"),
        ({"ttl_seconds": 0}, "ttl_seconds"),
        ({"subject": {"kind": "robot", "id": "a"}}, "is not one of .*human"),
        ({"subject": {"kind": "human", "id": "a\nb"}}, "subject.id"),
        ({"tenant_id": ""}, "tenant_id"),
        ({"max_priority": "urgent"}, "is not one of .*interactive"),
    ],
)
def test_bad_terms_name_the_field(change, message):
    with pytest.raises(InvalidInput, match=message):
        convert({"subject": {"kind": "human", "id": "a"}, "capabilities": ["inference"], **change}, Terms)


def test_admin_token_is_private_kept_and_reissued_before_it_expires(authority, clock, tmp_path):
    path = tmp_path / "admin.token"

    def ensured():
        ensure_admin_token(tmp_path, clock)
        assert path.stat().st_mode & 0o777 == 0o600
        token = path.read_text().strip()
        assert authority.verify(token).operator
        return token

    first = ensured()
    path.chmod(0o644)
    assert ensured() == first
    clock.now += 70 * DAY
    assert ensured() != first
    assert authority.verify(first)
    path.write_bytes(b"\xff")
    ensured()
