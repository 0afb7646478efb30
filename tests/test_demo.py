import numpy as np
import pytest

import graphconv as gcv
from graphconv import demo


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_demo_prints_the_plan_the_errors_and_the_times(device, capsys):
    assert demo.main(device) == 0
    _, plan, errors, times = capsys.readouterr().out.split("== ")
    assert device in plan
    assert all("block2.b" in section for section in (plan, errors, times))
    assert times.endswith("The results match the reference.\n")


@pytest.mark.parametrize("fault", [0.1, np.nan])
def test_one_wrong_element_fails_the_demo(fault, monkeypatch, capsys):
    run = gcv.Plan.run

    def faulty_run(plan, inputs):
        outputs = run(plan, inputs)
        outputs["y"][0, 0, 0, 0] += fault
        return outputs

    monkeypatch.setattr(gcv.Plan, "run", faulty_run)
    assert demo.main("cpu") == 1
    assert "do not match the reference" in capsys.readouterr().err
