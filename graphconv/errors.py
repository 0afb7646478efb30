"""Every error graphconv raises on purpose. Each is also the built-in a caller would expect."""


class GraphConvError(Exception):
    """Base of all graphconv errors."""


class InvalidValueError(GraphConvError, ValueError):
    """An argument has the right type and a wrong value."""


class InvalidTypeError(GraphConvError, TypeError):
    """An argument, or an array's elements, have the wrong type."""


class OutOfMemoryError(GraphConvError, MemoryError):
    """The device cannot hold what a plan needs."""


class LimitError(GraphConvError, MemoryError, ValueError):
    """No plan fits `workspace_limit`, `constant_limit` or the kernels' own limits on size."""


class DeviceError(GraphConvError, RuntimeError):
    """A device, or the software that drives it, is missing or has failed."""


class ScheduleError(GraphConvError, RuntimeError):
    """The verifier rejected a schedule, which is a bug in the planner or in a solver."""
