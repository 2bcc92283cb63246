"""Only Cython can use this module: see the `.pxd` beside it."""

from typing import final

from slotwise.core.log import Logged

@final
class Origin: ...

@final
class Lease: ...

@final
class Span: ...

@final
class Ending: ...

@final
class Request(Logged): ...
