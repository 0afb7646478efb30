"""The options that shape a schedule, checked once."""

from dataclasses import dataclass

from graphconv.accuracy import parse_tolerance
from graphconv.algorithms import AUTO, Patterns, parse_algorithm
from graphconv.errors import InvalidTypeError
from graphconv.sizes import parse_bytes


@dataclass(frozen=True)
class PlanOptions:
    algorithm: Patterns = AUTO
    tolerance: float | None = None
    workspace_limit: int | None = None
    constant_limit: int | None = None
    fuse: bool = True

    @classmethod
    def parse(
        cls,
        operation: str,
        *,
        algorithm: object,
        tolerance: object,
        workspace_limit: object,
        constant_limit: object,
        fuse: object,
    ) -> "PlanOptions":
        def limit(value: object, name: str) -> int | None:
            return None if value is None else parse_bytes(value, f"{operation}: {name}")

        if not isinstance(fuse, bool):
            raise InvalidTypeError(f"{operation}: fuse must be True or False, not {fuse!r}")
        return cls(
            algorithm=parse_algorithm(algorithm, operation),
            tolerance=parse_tolerance(tolerance, operation),
            workspace_limit=limit(workspace_limit, "workspace_limit"),
            constant_limit=limit(constant_limit, "constant_limit"),
            fuse=fuse,
        )
