"""Only Cython can use this module: see the `.pxd` beside it."""

from typing import final

from typing_extensions import disjoint_base

@disjoint_base
class Logged: ...

@final
class Log: ...
