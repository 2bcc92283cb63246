"""Grants: signed statements of who may do what."""

from slotwise.auth.authority import Authority, IssuedGrant
from slotwise.auth.grant import ROOT_TENANT, Grant, Subject, Terms
from slotwise.auth.watch import GrantWatch

__all__ = ["ROOT_TENANT", "Authority", "Grant", "GrantWatch", "IssuedGrant", "Subject", "Terms"]
