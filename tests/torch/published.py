"""Other people's models through the back end, at small sizes: `make test-models`."""

import collections
import copy

import diffusers
import pytest
import torch
import transformers
from monai.networks import nets

import graphconv as gcv
import graphconv.torch as gct
from benchmarks.published_models import TRAINED, WORKLOADS, Workload
from graphconv.torch.backend import compile_graph
from graphconv.torch.modules import is_convolution
from tests.reports import browser
from tests.torch.cases import relative_error, strict_and_fresh  # noqa: F401
from tests.torch.gradients import assert_within_twice_eagers_error, first_tensor
from tests.torch.test_backend import for_inference  # noqa: F401

LIBRARIES = {"esrgan": "spandrel", "resnet50": "timm", "efficientnet": "timm", "convnext": "timm"}
# Of one call. Wan's decoder is traced for three kinds of chunk, and the UNet has 16 blocks of attention.
PLANS = {"wan_vae": 6, "hunyuan_vae": 2, "flux_vae": 2, "sd_unet": 17}


def vision(name, **sizes):
    config = getattr(transformers, f"{name}Config")(**sizes)
    return lambda: (getattr(transformers, f"{name}Model")(config), (1, 3, 64, 64))


# Models that no benchmark times, each with the shape of its input and the number of its plans.
OTHERS = {
    "cogvideox": (
        lambda: (
            diffusers.AutoencoderKLCogVideoX(block_out_channels=(32,) * 4, layers_per_block=1).decoder,
            (1, 16, 3, 4, 4),
        ),
        1,
    ),
    "ltx": (
        lambda: (
            diffusers.AutoencoderKLLTXVideo(
                latent_channels=8,
                block_out_channels=(8,) * 4,
                decoder_block_out_channels=(16,) * 4,
                decoder_layers_per_block=(1,) * 5,
            ).decoder,
            (1, 8, 2, 2, 2),
        ),
        1,
    ),
    "tiny_vae": (lambda: (diffusers.AutoencoderTiny().decoder, (1, 4, 4, 4)), 1),
    "oobleck": (
        lambda: (diffusers.AutoencoderOobleck(encoder_hidden_size=8, decoder_channels=8).decoder, (1, 64, 4)),
        1,
    ),
    "segresnet": (lambda: (nets.SegResNet(), (1, 1, 16, 16, 16)), 1),
    "attention_unet": (lambda: (nets.AttentionUnet(3, 1, 2, (4, 8, 16), (2, 2)), (1, 1, 16, 16, 16)), 1),
    "vnet": (lambda: (nets.VNet(2), (1, 1, 32, 32)), 1),
    "densenet": (lambda: (nets.DenseNet(2, 3, 10, block_config=(3, 3)), (1, 3, 32, 32)), 1),
    "mobilenet_v2": (vision("MobileNetV2", initializer_range=0.2), 1),
    "convnext_v2": (vision("ConvNextV2", depths=[1] * 4), 1),
    "regnet": (vision("RegNet", depths=[1] * 4), 1),
    "bit": (vision("Bit", depths=[1] * 4), 1),
}


def assert_few_plans_and_eagers_result(workload, plans, device):
    workload.model.eval().to(device)
    workload = workload._replace(inputs=tuple(each.to(device) for each in workload.inputs))
    expected = first_tensor(copy.deepcopy(workload)())
    workload.compile(backend=compile_graph, dynamic=False, options={"cache_weights": True})
    assert relative_error(first_tensor(workload()), expected) < 2e-4
    stages = gct.explain(workload.model.decode if workload.is_vae else workload.model, *workload.inputs)
    assert sum(stage.plan is not None for stage in stages) == plans, stages


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_benchmarks_model(name, device):
    pytest.importorskip(LIBRARIES.get(name, "torch"))
    assert_few_plans_and_eagers_result(WORKLOADS[name](True), PLANS.get(name, 1), device)


@pytest.mark.parametrize("name", OTHERS)
def test_another_model(name, device):
    build, plans = OTHERS[name]
    model, shape = build()
    assert_few_plans_and_eagers_result(Workload(model, (torch.randn(shape),), torch.float32), plans, device)


@pytest.mark.parametrize("name", [*TRAINED, *OTHERS])
@torch.enable_grad()
def test_in_training_every_gradient_is_within_twice_pytorchs_error(name, device):
    pytest.importorskip(LIBRARIES.get(name, "torch"))
    if name in TRAINED:
        model, inputs, *_ = TRAINED[name](True)
        if name == "nnunet":  # its last norm would see two points, where even PyTorch's gradients are noise
            inputs = [torch.randn(1, 1, 64, 64, 64)]
    else:
        with torch.no_grad():  # or a weight norm's result could not be copied
            model, shape = OTHERS[name][0]()
        inputs = [torch.randn(shape)]
    for module in model.modules():  # float64 would draw other numbers
        if isinstance(module, torch.nn.modules.dropout._DropoutNd):
            module.p = 0
    batch = [torch.cat([each, each.flip(-1)]).to(device) for each in inputs]
    assert_within_twice_eagers_error(model.to(device), *batch, fullgraph=False)
    assert gct.plans()


@torch.enable_grad()
def test_a_slope_that_is_one_number_errs_as_pytorchs_does_over_many_draws(device):
    """In a single draw, two runs of PyTorch itself differ by over twice for three slopes in ten."""
    model = nets.UNet(2, 2, 3, (8, 16, 32), (2, 2), num_res_units=2).to(device)
    assert_within_twice_eagers_error(
        model, torch.randn(2, 2, 32, 32, device=device), draws=30, fullgraph=False
    )


def profile_by(route, workload, folder):
    """With the module that its names start from."""
    model, inputs = workload.model, workload.inputs
    if route == "convert":
        gct.convert(model)
    elif route == "back end":
        workload.compile(backend=compile_graph, dynamic=False)
    else:
        model = model.decoder if workload.is_vae else model
        torch.onnx.export(model, inputs, folder / "model.onnx", dynamo=route == "export", verbose=False)
        return gcv.plan(gcv.from_onnx(folder / "model.onnx"), device="cpu").profile(repeats=1), model
    return gct.profile(model.decode if workload.is_vae else model, *inputs, repeats=1), model


@browser.needs_chromium
@pytest.mark.parametrize("route", ["convert", "back end", "export", "TorchScript"])
@pytest.mark.parametrize("name", ["resnet50", "flux_vae", "nnunet"])
def test_a_report_has_the_models_names_and_its_structure_on_the_first_screen(name, route, tmp_path):
    pytest.importorskip(LIBRARIES.get(name, "torch"))
    workload, called = WORKLOADS[name](True), set()
    workload.model.eval()
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.add(module)):
        workload()
    profile, model = profile_by(route, workload, tmp_path)
    named = [model.get_submodule(each.layer) for each in profile.layers if each.filter_shape]
    assert collections.Counter(named) == collections.Counter(filter(is_convolution, called))
    profile.save(tmp_path / "report.html")
    screen = browser.first_screen((tmp_path / "report.html").read_text("utf-8"))
    assert screen["bottom"] <= 900
    assert screen["smallest"] >= 11
