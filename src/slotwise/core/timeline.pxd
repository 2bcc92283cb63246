from slotwise.core.fields cimport Fields
from slotwise.core.state cimport State


cdef dict timeline(State state, Fields fields)
