"""Who gets a slot next, and who is asked to give one up. These functions change nothing."""

from libc.stdint cimport INT32_MAX

from slotwise.core.native cimport sw_moment
from slotwise.core.queue cimport Line, is_ahead
from slotwise.core.request cimport BATCH, INTERACTIVE, VERIFICATION
from slotwise.core.resource cimport agent_key
from slotwise.core.shares cimport accounts_of


cdef int64_t slots_for(Resource resource, int rank) noexcept:
    """How many slots this class could ever hold."""
    return resource.capacity - (0 if rank == INTERACTIVE else resource.reserved_slots)


cdef int64_t room_for(Resource resource, int rank) noexcept:
    """How many slots this class may take now."""
    cdef int64_t free = resource.capacity - resource.busy_slots if resource.available else 0
    if rank != INTERACTIVE:
        free -= max(0, resource.reserved_slots - resource.interactive_slots)
    return max(0, free)


cdef int64_t allowance(Resource resource, Request request) except -1:
    """How many more requests like this one may run before its agent or its grant is at its cap."""
    cdef int64_t left = INT32_MAX
    if resource.max_per_agent:
        left = resource.max_per_agent - resource.running_by.get(agent_key(request), 0)
    if resource.max_per_grant and request.origin.grant:
        left = min(left, resource.max_per_grant - resource.running_by.get(request.origin.grant, 0))
    return max(0, left)


cdef bint runs_at_once(Resource resource, Request request) except -1:
    """Whether a newcomer is sure of a slot. A waiter beside a free slot cannot use it, or is saving up."""
    if request.slots > room_for(resource, request.rank) or not allowance(resource, request):
        return False
    for line in resource.queue.lines.values():
        if (<Line>line).slots > 1:
            return False
    return True


cdef inline bint competes(Resource resource, Line line) except -1:
    if line.slots > slots_for(resource, line.rank):
        return False
    return not resource.queue.by_account or allowance(resource, line.sample()) > 0


cdef Request best_waiter(Resource resource, sw_moment moment, int above_rank):
    cdef Request best = None, head
    cdef Line line
    for line in resource.queue.lines.values():
        if line.rank > above_rank and competes(resource, line):
            head = line.head(moment)
            if is_ahead(head, best, moment):
                best = head
    return fairest(resource, moment, best.rank) if resource.fair and best is not None else best


cdef Request fairest(Resource resource, sw_moment moment, int rank):
    """The least served subject, then the least served of its agents. The usual order settles ties."""
    cdef Line line
    cdef Request head, best
    cdef list heads = [
        line.head(moment)
        for line in resource.queue.lines.values()
        if line.rank == rank and competes(resource, line)
    ]
    for level in range(2):
        best, least = None, None
        for head in heads:
            load = resource.tally.shares.load(accounts_of(head)[level])
            if best is None or load < least or (load == least and is_ahead(head, best, moment)):
                best, least = head, load
        subject = accounts_of(best)[0]
        heads = [head for head in heads if accounts_of(head)[0] == subject]
    return best


cdef Request next_to_admit(Resource resource, int64_t now_ms, int above_rank):
    """A request that needs several slots holds back those behind it, or it would never get them."""
    if resource.queue.depth == 0 or room_for(resource, INTERACTIVE) == 0:
        return None
    cdef sw_moment moment = resource.policy.moment(now_ms)
    cdef Request best = None
    if resource.yielding_slots:
        # Whoever the holders were asked to yield to has first call on every slot until they have.
        best = best_waiter(resource, moment, max(above_rank, BATCH))
    if best is None:
        best = best_waiter(resource, moment, above_rank)
    if best is not None and resource.reserved_slots and best.slots > room_for(resource, best.rank):
        best = best_waiter(resource, moment, max(above_rank, VERIFICATION))
    return best if best is not None and best.slots <= room_for(resource, best.rank) else None


cdef int64_t shortfall(Resource resource, int above_rank) except? -1:
    """The slots that higher classes wait for, less those that are free or on their way."""
    cdef int64_t wanted = 0
    cdef Line line
    for line in resource.queue.lines.values():
        if line.rank > above_rank and competes(resource, line):
            wanted += line.slots * min(<int64_t>line.root.size, allowance(resource, line.sample()))
    return wanted - resource.yielding_slots - room_for(resource, BATCH)


cdef Request next_to_preempt(Resource resource):
    """The lowest class, then the cheapest to interrupt, then the latest admitted."""
    if not resource.preemptible or not resource.available or shortfall(resource, BATCH) <= 0:
        return None
    cdef Request holder, victim = None
    for holder in resource.preemptible:
        cost = (holder.rank, holder.lease.preempt_cost or holder.input_tokens, -holder.lease.token)
        if victim is None or cost < least:
            victim, least = holder, cost
    return victim if shortfall(resource, victim.rank) > 0 else None
