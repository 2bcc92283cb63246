"""Who is calling, as far as the scheduler needs to know."""

cimport cython

BATCH_BASE = BATCH_SCORE


@cython.final
cdef class Caller:
    """The identity and the bounds under which a command runs. `caller.pyi` explains the fields."""

    def __init__(
        self,
        str tenant_id not None="",
        str subject not None="",
        str owner_id not None="",
        str grant_id not None="",
        bint admin=False,
        bint operator=False,
        resources=None,
        default_priority=None,
        max_priority=None,
    ):
        self.tenant_id, self.subject, self.owner_id, self.grant_id = tenant_id, subject, owner_id, grant_id
        self.admin, self.operator = admin, operator
        self.resources = None if resources is None else tuple(resources)
        self.default_priority, self.max_priority = default_priority, max_priority

    cpdef bint covers(self, str resource_id) except -1:
        if self.resources is None:
            return True
        for scope in self.resources:
            if resource_id == scope or resource_id.startswith(scope.rstrip("/") + "/"):
                return True
        return False


ANONYMOUS = Caller()
EMBEDDED = Caller(operator=True)
