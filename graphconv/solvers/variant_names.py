"""Every name that a variant can have on any problem and device, to tell a misspelling from a mismatch."""

import difflib
import functools
import itertools
import re
from collections.abc import Iterable

from graphconv.core.errors import InvalidValueError
from graphconv.numerics.winograd.candidates import TILE_SIZES
from graphconv.numerics.winograd.domains import Domain
from graphconv.solvers import SOLVERS, turned
from graphconv.solvers.base import Solver

_SIDES = [str(size) for size in (1, *TILE_SIZES)]
_TILES = ["x".join(sides) for rank in (1, 2, 3) for sides in itertools.product(_SIDES, repeat=rank)]
_WITH_SUBPIXEL = ["implicit_gemm", "subpixel_implicit_gemm"]

# Names of many parts, as the choices for each. An empty one leaves the part out.
# A solver that is not listed here gives its names by `Solver.suffixes`.
_FAMILIES = (
    (["winograd"], _TILES, list(Domain), ["", "pieces"], ["", "folded"]),
    (["winograd"], _TILES, [Domain.FP16_M32], ["", "folded"], ["x", "dy"]),
    (["winograd_fused"], ["", "merged"], ["fp16", "bf16"]),
    (["implicit_gemm"], ["fp16", "bf16", "split", "int8"], ["mma"]),
    (_WITH_SUBPIXEL, ["fp16", "bf16", "split", "tf32"], ["wgmma"], ["", "streamk"]),
    (_WITH_SUBPIXEL, ["fp16", "bf16"], ["halo"], ["", "streamk"]),
    (["implicit_gemm"], ["fp16", "bf16", "tf32"], ["planar"], ["", "streamk"]),
    (["implicit_gemm"], ["fp16", "bf16", "split", "tf32"], ["resident"]),
    (["implicit_gemm"], ["fp16", "bf16"], ["patches"]),
    (["implicit_gemm"], ["im2col", "col2im"], ["", "short"]),
    (["implicit_gemm_im2col_raw"],),
    (["direct"], ["fp32", "int32"], ["", "repacked", "sliding", "sliding_repacked"]),
    (["direct"], ["channels", "groups", "rows"]),
    (["subpixel_implicit_gemm"], ["fp16_mma", "bf16_mma", "split_mma", "col2im", "col2im_short"]),
    (["subpixel_direct"], ["fp32", "channels", "groups", "rows"]),
)
_MAY_BE_TURNED = re.compile(
    r"winograd_fused_.*16|winograd_rows_.*_\d|.*implicit_gemm_.*(mma|halo|planar|streamk|resident)"
)


def plain_twin(name: str) -> str:
    """The variant that rounds as this one does, and is offered whatever the tensors' sizes."""
    return name.removesuffix(f"_{turned.SUFFIX}").removesuffix("_streamk").replace("_planar", "_wgmma")


def known_patterns() -> frozenset[str]:
    """The names, and their leading parts."""
    return _patterns_of(tuple(SOLVERS))


@functools.cache
def _patterns_of(solvers: tuple[Solver, ...]) -> frozenset[str]:
    families = (*_FAMILIES, *(([solver.name], ["", *solver.suffixes]) for solver in solvers))
    names = ["_".join(filter(None, parts)) for family in families for parts in itertools.product(*family)]
    names += [f"{name}_{turned.SUFFIX}" for name in names if _MAY_BE_TURNED.fullmatch(name)]
    return frozenset(part for name in names for part in itertools.accumulate(name.split("_"), "{}_{}".format))


def likely_meant(pattern: str) -> str | None:
    # No longer name is near any other, and comparing takes quadratic time.
    return next(iter(difflib.get_close_matches(pattern[:64], known_patterns(), n=1)), None)


def check_spelling(patterns: Iterable[str], what: str) -> None:
    """A misspelt name is an error even where the rest of the list would do."""
    for pattern in patterns:
        name = pattern.removeprefix("-")
        if pattern == "auto" or name in known_patterns():
            continue
        meant = likely_meant(name)
        hint = "" if meant is None else f"did you mean {pattern.removesuffix(name) + meant!r}? Else "
        solvers = sorted(solver.name for solver in SOLVERS)
        raise InvalidValueError(
            f"{what}: algorithm {pattern!r} is unknown: {hint}use 'auto', or a name that starts with "
            f"{' or '.join(solvers)}; plan.explain() lists them"
        )
