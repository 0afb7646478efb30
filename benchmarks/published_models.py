"""Published models from their makers' libraries, unchanged, with random weights, at the sizes people run.

`small` shrinks one for a test. They need the `models` extra, and some need timm or spandrel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Workload(NamedTuple):
    model: nn.Module
    inputs: tuple[Tensor, ...]
    dtype: torch.dtype
    is_vae: bool = False  # then its decoder is compiled, and `decode` is called

    def compile(self, **keywords: Any) -> None:
        part = self.model.get_submodule("decoder" if self.is_vae else "")
        part.compile(**keywords)

    def __call__(self) -> Any:
        model: Any = self.model
        result = (model.decode if self.is_vae else model)(*self.inputs)
        return getattr(result, "sample", result)


def wan_vae(small: bool) -> Workload:
    """17 frames of 480 × 832."""
    from diffusers import AutoencoderKLWan

    width, latents = (16, (3, 4, 6)) if small else (96, (5, 60, 104))
    return Workload(AutoencoderKLWan(base_dim=width), (torch.randn(1, 16, *latents),), torch.bfloat16, True)


def hunyuan_vae(small: bool) -> Workload:
    """A tile of 17 frames of 256 × 256."""
    from diffusers import AutoencoderKLHunyuanVideo

    sizes, latents = ({"block_out_channels": (32,) * 4}, (2, 2, 2)) if small else ({}, (5, 32, 32))
    return Workload(
        AutoencoderKLHunyuanVideo(**sizes).decoder, (torch.randn(1, 16, *latents),), torch.bfloat16
    )


def flux_vae(small: bool) -> Workload:
    """An image of 832 × 1216."""
    from diffusers import AutoencoderKL

    widths, latents = ((32, 32, 64, 64), (4, 6)) if small else ((128, 256, 512, 512), (104, 152))
    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=widths, layers_per_block=2, latent_channels=16, use_quant_conv=False,
        use_post_quant_conv=False,
    )  # fmt: skip
    return Workload(vae, (torch.randn(1, 16, *latents),), torch.bfloat16, True)


def esrgan(small: bool) -> Workload:
    """The model of six blocks, from 360 × 640 to four times that."""
    from spandrel.architectures.ESRGAN import ESRGAN

    blocks, image = (1, (16, 16)) if small else (6, (360, 640))
    return Workload(ESRGAN(num_blocks=blocks), (torch.rand(1, 3, *image),), torch.float16)


def hifigan(small: bool) -> Workload:
    """Eight spectrograms of 800 frames."""
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    config = SpeechT5HifiGanConfig(
        upsample_initial_channel=64 if small else 512, upsample_rates=[8, 8, 2, 2],
        upsample_kernel_sizes=[16, 16, 4, 4], initializer_range=0.02,
    )  # fmt: skip
    return Workload(
        SpeechT5HifiGan(config), (torch.randn((1, 8, 80) if small else (8, 800, 80)),), torch.float16
    )


def dac(small: bool) -> Workload:
    """The codec's decoder, on four clips of 430 frames."""
    from transformers import DacConfig, DacModel

    config, codes = (
        (DacConfig(decoder_hidden_size=64), (1, 1024, 4)) if small else (DacConfig(), (4, 1024, 430))
    )
    return Workload(DacModel(config).decoder, (torch.randn(codes),), torch.bfloat16)


def nnunet(small: bool) -> Workload:
    """Two patches of 128³."""
    from monai.networks.nets import DynUNet

    widths, patches = (
        ([8] * 6, (1, 1, 64, 32, 32)) if small else ([32, 64, 128, 256, 320, 320], (2, 1, *[128] * 3))
    )
    model = DynUNet(
        3, 1, 4, kernel_size=[3] * 6, strides=[1, *[2] * 5], upsample_kernel_size=[2] * 5, filters=widths
    )
    return Workload(model, (torch.randn(patches),), torch.float16)


def sd_unet(small: bool) -> Workload:
    """Stable Diffusion 1.5's, on eight latents of 64 × 64."""
    from diffusers import UNet2DConditionModel

    sizes, count, side = ({"block_out_channels": (32, 64, 64, 64)}, 1, 8) if small else ({}, 8, 64)
    inputs = torch.randn(count, 4, side, side), torch.full((count,), 500.0), torch.randn(count, 77, 768)
    return Workload(UNet2DConditionModel(cross_attention_dim=768, **sizes), inputs, torch.float16)


def ddpm(small: bool) -> Workload:
    """A UNet without attention, on 64 images of 64 × 64."""
    from diffusers import UNet2DModel

    widths, count, side = ((32, 32, 64), 1, 8) if small else ((128, 256, 512), 64, 64)
    unet = UNet2DModel(
        block_out_channels=widths, layers_per_block=1, add_attention=False,
        down_block_types=("DownBlock2D",) * 3, up_block_types=("UpBlock2D",) * 3,
    )  # fmt: skip
    return Workload(unet, (torch.randn(count, 3, side, side), torch.full((count,), 500.0)), torch.bfloat16)


def _classifier(name: str) -> Callable[[bool], Workload]:
    def build(small: bool) -> Workload:
        import timm

        images = torch.randn((1, 3, 64, 64) if small else (128, 3, 224, 224))
        return Workload(timm.create_model(name), (images,), torch.bfloat16)

    return build


WORKLOADS: dict[str, Callable[[bool], Workload]] = {
    **{build.__name__: build for build in (wan_vae, hunyuan_vae, flux_vae, esrgan, hifigan, dac, nnunet)},
    "resnet50": _classifier("resnet50"),
    "efficientnet": _classifier("efficientnet_b0"),
    "sd_unet": sd_unet,
    "convnext": _classifier("convnext_tiny"),
}

TRAINED: dict[str, Callable[[bool], Workload]] = {
    "nnunet": nnunet,
    "ddpm": ddpm,
    "resnet50": WORKLOADS["resnet50"],
}


def as_deployed(workload: Workload, *, channels_last: bool = True) -> Workload:
    """In its own type. The model is changed in place."""

    def converted(tensor: Tensor) -> Tensor:
        orders = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
        dtype = workload.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(dtype=dtype, memory_format=orders.get(tensor.ndim, torch.contiguous_format))

    workload.model._apply(converted)
    return workload._replace(inputs=tuple(map(converted, workload.inputs)))
