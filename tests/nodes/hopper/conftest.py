import pytest

from graphconv.solvers.cost.hopper_tiles import TiledVariant


@pytest.fixture(params=["best tile", pytest.param("several consumers", marks=pytest.mark.gpu)])
def any_consumers(request, monkeypatch):
    """A test's small problem would take a tile of one consumer, and real ones mostly have more."""

    def shared_tile(variant):
        return next(tile for tile in variant.tiles if tile.consumers > 1)

    if request.param == "several consumers":
        monkeypatch.setattr(TiledVariant, "tile", property(shared_tile))
