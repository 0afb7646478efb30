"""The `algorithm` option: patterns that select variants by the leading parts of their names."""

from collections.abc import Sequence

from graphconv.core.errors import InvalidTypeError, InvalidValueError

AlgorithmLike = str | Sequence[str]
Patterns = tuple[str, ...]

AUTO: Patterns = ("auto",)
# Programs exclude the first to keep a NaN within its group. So that excludes the second, unless it is named.
_MERGED_WINOGRAD, _MERGED_GROUPS = "winograd_fused_merged", "grouped_merged"


def parse_algorithm(algorithm: object, operation: str) -> Patterns:
    patterns = [algorithm] if isinstance(algorithm, str) else algorithm
    if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
        raise InvalidTypeError(
            f'{operation}: algorithm must be a name such as "winograd_4x4" or a list of names, '
            f"not {algorithm!r}"
        )
    if not patterns:
        raise InvalidValueError(f'{operation}: algorithm is an empty list: use "auto" to allow everything')
    return tuple(pattern.strip().lower() for pattern in patterns)


def matches(pattern: str, variant: str) -> bool:
    return pattern == "auto" or f"{variant}_".startswith(f"{pattern}_")


def selects(patterns: Patterns, variant: str) -> bool:
    """A list of exclusions alone leaves everything else in."""
    included = [pattern for pattern in patterns if not pattern.startswith("-")] or AUTO
    excluded = [pattern[1:] for pattern in patterns if pattern.startswith("-")]
    if matches(_MERGED_GROUPS, variant) and not any(matches(p, variant) for p in included if p != "auto"):
        excluded += [_MERGED_GROUPS for p in excluded if matches(p, _MERGED_WINOGRAD)]
    return any(matches(p, variant) for p in included) and not any(matches(p, variant) for p in excluded)
