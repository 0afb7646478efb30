import base64
import importlib
import itertools
import json
import math
import pkgutil
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import graphconv as gcv
from graphconv import nodes, reports
from graphconv.nodes.base import Node
from graphconv.reports.pictures.legends import kind_colours
from graphconv.reports.pictures.tracks import assign_tracks
from tests import ROOT
from tests.reports import test_samples as samples

SVG = "{http://www.w3.org/2000/svg}"


def pictures(html):
    """Each inline picture by its label, parsed as strict XML."""
    roots = map(ElementTree.fromstring, re.findall(r"(?s)<svg.*?</svg>", html))
    return {root.get("aria-label"): root for root in roots}


def labels(picture):
    return [text.text for text in picture.iter(f"{SVG}text")]


def shapes_by_name(picture):
    """Rectangles by the first line of their hover text."""
    return {rect[0].text.split("\n")[0]: rect for rect in picture.iter(f"{SVG}rect") if len(rect)}


def dag_of(displayed):
    return pictures(displayed._repr_mimebundle_()["text/html"])["The plan's nodes, by operation"]


def test_a_graph_as_text():
    assert repr(samples.one_convolution()).splitlines() == [
        "Graph with 1 input, 2 constants, 1 operation, 1 output",
        "  input x: 8×256×56×56 float16 12.2 MiB",
        "  constant w: 256×256×3×3 float16 1.1 MiB",
        "  constant bias: 256 float16 512 B",
        "  conv = conv(x, w, bias; 3×3, 256 to 256, bias, relu): 8×256×56×56 float16 12.2 MiB",
        "  output y = conv",
    ]


def test_a_graph_draws_at_every_stage_of_building():
    g = gcv.Graph()
    assert g._repr_mimebundle_() == {
        "text/plain": "Graph with 0 inputs, 0 constants, 0 operations, 0 outputs"
    }
    x = g.input("x", ())
    assert labels(ElementTree.fromstring(g._repr_mimebundle_()["image/svg+xml"]))[:2] == ["x", "input"]
    g.output("y", g.add(x, x))
    assert "scalar float32 4 B" in g._repr_mimebundle_()["text/html"]


def test_a_plan_as_text():
    lines = str(gcv.plan(samples.elementwise(), device="h100", fuse=False)).splitlines()
    assert re.fullmatch(r"Estimate   [\d.]+ µs; most in sum \(\d+%\)", lines.pop(3))
    assert lines == [
        "Plan for NVIDIA H100 (preset)",
        "Work       2 operations as 2 nodes in 2 steps",
        "Options    fuse=False",
        "Workspace  1000.0 KiB (live peak 1000.0 KiB, 1000.0 KiB with no reuse)",
        "Peak       step 0, in gate: gate 1000.0 KiB; again in step 1",
        "Constants  0 B",
        "",
        "step  node              writes",
        "----  ----------------  ---------------------------",
        "   0  gate.elementwise  1000×256 float32 1000.0 KiB",
        "   1  sum.elementwise   1000×256 float32 1000.0 KiB",
    ]


def test_the_text_names_each_convolutions_variant():
    plan = samples.tower_plan()
    rows = {line.split()[0]: line for line in str(plan).splitlines() if line.startswith("block")}
    winners = [row for row in plan.explain() if row.chosen]
    assert len(winners) == 50
    assert all(
        row.variant in rows[row.operation] and f"{row.error:.1e}" in rows[row.operation] for row in winners
    )


def test_plan_data_is_plain_and_agrees_with_the_plan():
    plan = samples.tower_plan()
    data = reports.plan_data(plan._schedule)
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    assert (data["workspace_bytes"], data["constant_bytes"]) == (plan.workspace_bytes, plan.constant_bytes)
    assert data["no_reuse_bytes"] == sum(buffer.size for buffer in plan.buffers)
    assert {node["name"]: node["step"] for node in data["nodes"]} == dict(plan.dag.nodes(data="step"))
    assert [(t["name"], t["offset"], t["end"]) for t in data["tensors"] if t["region"] == "workspace"] == [
        (buffer.name, buffer.offset, buffer.end) for buffer in plan.buffers
    ]


def test_the_workspace_map_puts_steps_across_and_offsets_up():
    plan = gcv.plan(samples.tower(2), device="h100", algorithm=samples.STAGED)
    html = plan._repr_mimebundle_()["text/html"]
    rects = shapes_by_name(pictures(html)["The workspace: steps across, offsets up"])
    # Intermediates alone: a result shares its name with its operation's band.
    large = [b for b in plan.buffers if b.size > plan.workspace_bytes / 20 and b.name.count(".") == 2]
    boxes = {b: [float(rects[b.name].get(key)) for key in ("x", "y", "width", "height")] for b in large}
    assert len(boxes) >= 4
    first = large[0]
    left, top, width, height = boxes[first]
    per_step, per_byte = width / (first.end - first.start), height / first.size
    for buffer, (x, y, w, h) in boxes.items():
        assert x - left == pytest.approx((buffer.start - first.start) * per_step, abs=1)
        assert top + height - (y + h) == pytest.approx((buffer.offset - first.offset) * per_byte, abs=1)
        assert (w, h) == pytest.approx(
            ((buffer.end - buffer.start) * per_step, buffer.size * per_byte), abs=1
        )


def test_the_dag_has_every_node_in_order_and_marks_those_that_run_once():
    plan = gcv.plan(samples.tower(5), device="h100", algorithm=samples.STAGED)
    rects = shapes_by_name(dag_of(plan))
    for name, node in plan.dag.nodes(data=True):
        assert (rects[name].get("stroke-dasharray") is not None) == (node["step"] is None)
    for source, target in plan.dag.edges:
        same_card = plan.dag.nodes[source]["operation"] == plan.dag.nodes[target]["operation"]
        axis = "x" if same_card else "y"
        assert float(rects[source].get(axis)) < float(rects[target].get(axis))
    assert labels(dag_of(plan)).count("64×128×19×19") == 10


def test_a_loop_over_slices_is_marked():
    plan = gcv.plan(
        samples.one_convolution(1),
        device="h100",
        algorithm="winograd_1x4_fp16_m16",
        gemm="cublaslt",
        workspace_limit="4MiB",
    )
    index, step = max(enumerate(plan._schedule.steps), key=lambda pair: pair[1].slices)
    assert f"step {index} loops over {step.slices} slices" in labels(dag_of(plan))
    assert f"{step.slices} slices" in str(plan)


def test_the_slowest_node_has_the_strongest_tint():
    plan = gcv.plan(samples.elementwise(), device="h100", fuse=False)
    profile = samples.made_up_profile(
        plan, {"gate.elementwise": (1e-3,), "sum.elementwise": (4e-3,)}, (5e-3,)
    )
    rects = shapes_by_name(dag_of(profile))
    assert float(rects["sum.elementwise"].get("fill-opacity")) > 2 * float(
        rects["gate.elementwise"].get("fill-opacity")
    )
    assert "4.00 ms, 80%" in labels(dag_of(profile))


def test_an_empty_batch_draws():
    plan = gcv.plan(samples.one_convolution(batch=0), device="h100")
    assert "This plan needs no workspace." in labels(ElementTree.fromstring(reports.plan_svg(plan._schedule)))
    profile = samples.made_up_profile(plan, total=(0.0,))
    assert "No node took any time." in profile._repr_mimebundle_()["text/html"]
    assert str(profile.compare(profile)).startswith("A takes 0 µs and B takes 0 µs")


def test_tracks_are_shared_only_by_edges_that_do_not_overlap():
    spans = {"long": (0, 9), "first": (0, 2), "second": (2, 4), "across": (1, 4)}
    assert assign_tracks(spans) == {"first": 0, "second": 0, "across": 1, "long": 2}


def test_names_stay_text_in_every_view():
    graph = samples.awkward()
    plan = gcv.plan(graph, device="h100", algorithm=samples.STAGED, fuse=False)
    profile = samples.made_up_profile(plan)
    bundles = [shown._repr_mimebundle_() for shown in (graph, plan, profile, profile.compare(profile))]
    tables = (plan.buffers[:], plan.explain(), profile.nodes[:])
    bundles += [{"text/plain": repr(table), "text/html": table._repr_html_()} for table in tables]
    for bundle in bundles:
        text, html = bundle["text/plain"], bundle["text/html"]
        assert samples.MARKUP_NAME in text
        assert "&lt;script&gt;alert(&quot;&amp;&quot;)" in html
        assert "<script" not in html
        assert all(line.isprintable() for line in itertools.chain(text.split("\n"), html.split("\n")))
        pictures(html)
    assert r"red\x1b[31m\x00\n\u202e\ud800" in repr(graph)
    assert samples.MARKUP_NAME in labels(ElementTree.fromstring(reports.plan_svg(plan._schedule)))


def test_an_output_is_self_contained_and_cannot_clash_with_its_page():
    html = gcv.plan(samples.one_convolution(), device="h100")._repr_mimebundle_()["text/html"]
    assert not re.search(r'<script|href="(?!#)|url\(|src="(?!data:)', html)
    other = gcv.plan(samples.one_convolution(batch=4), device="h100")._repr_mimebundle_()["text/html"]
    ids, others = (set(re.findall(r'\bid="([^"]*)"', each)) for each in (html, other))
    assert set(re.findall(r'href="#([^"]*)"', html)) == ids != others
    (style,) = re.findall(r"<style>(.*?)</style>", html)
    assert all(rule.startswith(".gcv-report") for rule in style.split("}")[:-1])
    stills = [ElementTree.fromstring(base64.b64decode(data)) for data in re.findall(r'base64,([^"]*)', html)]
    assert list(map(labels, stills)) == list(map(labels, pictures(html).values()))


def test_importing_the_reports_brings_no_heavy_library():
    heavy = ("rich", "networkx", "llvmlite", "pycuda", "matplotlib")
    code = f"import sys, graphconv.reports; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_the_table_of_convolutions_names_directions_and_exact_results():
    g = gcv.Graph()
    x, w = g.input("x", (1, 8, 6, 6), "int8"), g.input("w", (8, 8, 3, 3), "int8")
    g.output("up", g.conv_transpose(x, w))
    g.output("dx", g.conv_backward_data(x, w, x.shape, padding=1))
    g.output("dw", g.conv_backward_weights(x, x, w.shape, padding=1))
    text = repr(gcv.plan(g, device="h100"))
    for direction in ("transposed", "data gradient", "weight gradient"):
        assert re.search(rf"{direction}, 3×3, 8 to 8 +\w+ +\S+ +0 +0 ", text)


def test_a_kind_of_node_keeps_its_colour_from_plan_to_plan():
    kinds = ["range_scan", "pack", "implicit_gemm", "direct", "split_sum", "gemm", "from_a_later_release"]
    colours = kind_colours(kinds)
    assert colours == kind_colours(reversed(kinds))
    assert len(set(colours.values())) == len(kinds)


def test_a_buffer_too_narrow_for_its_name_shows_the_end_of_it():
    g = gcv.Graph()
    x, w = g.input("x", (8, 64, 32, 32), channels_last=True), g.constant("w", shape=(64, 64, 3, 3))
    for index in range(8):
        x = g.conv(x, w, padding=1, name=f"a_long_name_{index}")
    g.output("y", x)
    html = gcv.plan(g, device="h100", algorithm="winograd_4x4_fp32")._repr_mimebundle_()["text/html"]
    assert labels(pictures(html)["The workspace: steps across, offsets up"]).count("V") == 8


def test_every_kind_of_node_has_a_colour_of_its_own_and_a_line_in_the_docs():
    modules = (
        importlib.import_module(module.name)
        for module in pkgutil.walk_packages(nodes.__path__, "graphconv.nodes.")
    )
    classes = (value for module in modules for value in vars(module).values() if isinstance(value, type))
    kinds = {node.kind for node in classes if issubclass(node, Node) and hasattr(node, "kind")}
    assert {"fused_winograd", "pointer_table", "resample"} <= kinds
    page = (ROOT / "docs" / "profiles.md").read_text("utf-8")
    assert {kind for kind in kinds if f"`{kind}`" not in page} == set()
    colours = kind_colours(sorted(kinds))
    assert colours == {kind: kind_colours([kind])[kind] for kind in kinds}
    # Only two copies and two repairs share one, and each node of the CPU's with its twin on a GPU.
    twins = {"tile_copy", "transform_repair", "filter_blocks", "patch_gemm", "patch_dot", "part_totals"}
    distinct = [bytes.fromhex(colours[kind][1:]) for kind in kinds - twins]
    assert min(itertools.starmap(math.dist, itertools.combinations(distinct, 2))) > 45


def test_weights_that_are_inputs_are_drawn_with_their_layer():
    g = gcv.Graph()
    x, w, scale = g.input("x", (2, 8, 6, 6)), g.input("stem.weight", (8, 8, 3, 3)), g.input("stem.bias", (8,))
    g.output("y", g.conv(x, w, scale, name="stem"))
    texts = labels(dag_of(gcv.plan(g, device="h100")))
    assert [text.split(":")[0] for text in texts if text.startswith("input ")] == ["input x"]
    assert "weights, 2.3 KiB: weight 8×8×3×3, bias 8" in texts
    assert labels(ElementTree.fromstring(g._repr_mimebundle_()["image/svg+xml"])).count("input") == 1
