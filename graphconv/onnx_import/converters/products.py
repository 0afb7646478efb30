"""Matrix products, as linear layers."""

from graphconv.errors import InvalidValueError
from graphconv.onnx_import.model import Known
from graphconv.onnx_import.site import Converter, Site
from graphconv.operations import Value


def _weight(site: Site, *, transposed: bool) -> Value:
    operand = site.operand(1)
    if len(operand.shape) != 2:
        raise InvalidValueError(f"its second input must be a matrix, and has shape {operand.shape}")
    if not transposed:
        return site.value(1)
    if isinstance(operand, Known):
        return site.builder.value(site.builder.transposed(operand))
    return site.permute(operand, (1, 0))


def _gemm(site: Site) -> Value:
    x, weight = site.value(0), _weight(site, transposed=not site.attribute("transB"))
    if site.attribute("transA"):
        axes = range(len(x.shape))
        x = site.permute(x, [*axes[:-2], *axes[-2:][::-1]])
    alpha, beta = site.attribute("alpha", 1.0), site.attribute("beta", 1.0)
    addend = site.optional(2) if beta else None
    if addend is not None and addend.shape == weight.shape[:1] and alpha == beta == 1:
        return site.graph.linear(x, weight, site.parameter(2), name=site.name())
    product = site.scale(site.graph.linear(x, weight, name=site.name()), alpha)
    if addend is None:
        return product
    return site.add(product, site.scale(site.value(2), beta))


def _matmul(site: Site) -> Value:
    """A third input is the bias of an Add that followed."""
    weight = _weight(site, transposed=True)
    return site.graph.linear(site.value(0), weight, site.parameter(2), name=site.name())


CONVERTERS: dict[str, Converter] = {"Gemm": _gemm, "MatMul": _matmul}
