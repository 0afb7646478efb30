"""How blocks share the tiles of a last wave. See cuda_kernels/hopper/hopper_stream_k.cuh."""

import ctypes
import math
from typing import NamedTuple

from graphconv.core.dtypes import DType
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.base import Buffer
from graphconv.nodes.hopper.config import WARPGROUP, GemmTile, StreamKTile
from graphconv.nodes.launch.launches import WARP, Divider

_FLAG_FLOATS = 2


class SharesArguments(ctypes.Structure):
    _fields_ = (
        ("sums", ctypes.c_void_p),
        ("flags", ctypes.c_void_p),
        ("stages", Divider),
        ("whole_waves", ctypes.c_int32),
        ("share", ctypes.c_int32),
    )


class Shares(NamedTuple):
    """Each cluster has `whole_waves` tiles to itself, and `share` of the `stages` of those that are left."""

    tile: GemmTile
    blocks: int
    stages: int
    whole_waves: int
    share: int

    @classmethod
    def of(cls, tile: GemmTile, tiles: int, stages: int, processors: int) -> "Shares":
        """`tiles` are those of whole clusters, and `stages` those of one tap."""
        clusters = processors // tile.cluster
        whole_waves, rest = divmod(tiles, clusters)
        splits = tile.splits if isinstance(tile, StreamKTile) else 1
        share = max(ceil_div(rest * stages, clusters), ceil_div(stages, splits))
        used = clusters if whole_waves else ceil_div(rest * stages, share)
        return cls(tile, used * tile.cluster, stages, whole_waves, share if rest else stages)

    @property
    def most_givers(self) -> int:
        """The blocks whose sums one block takes."""
        return ceil_div(self.stages - math.gcd(self.stages, self.share), self.share)

    @property
    def _sums(self) -> int:
        return self.blocks * self.tile.block_rows * self.tile.block_columns

    @property
    def scratch(self) -> TensorSpec:
        warps = self.blocks * self.tile.consumers * WARPGROUP // WARP
        return TensorSpec.dense((self._sums + _FLAG_FLOATS * warps,), DType.FLOAT32)

    @property
    def arguments(self) -> SharesArguments:
        return SharesArguments(stages=Divider.of(self.stages), whole_waves=self.whole_waves, share=self.share)

    def pointers(self, scratch: Buffer) -> dict[str, Buffer]:
        flags = scratch.view((scratch.spec.size - self._sums,), (1,), self._sums)
        return {"shares.sums": scratch, "shares.flags": flags}
