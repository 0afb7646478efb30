import pytest
import torch

from graphconv.torch.workspaces import StreamWorkspace

MIB = 1 << 20


@pytest.mark.parametrize(
    ("needed", "limit", "taken"),
    [(800, None, 900), (800, 1000, 900), (800, 830, 830), (800, 800, 800), (32768, None, 32896), (0, 0, 0)],
)
def test_a_workspace_has_a_little_room_to_spare_and_none_past_the_limit(needed, limit, taken):
    workspace = StreamWorkspace(torch.device("meta"), 0)
    assert workspace.at_least(needed * MIB, limit and limit * MIB).numel() == taken * MIB


def test_a_workspace_stays_where_it_is_while_it_is_large_enough():
    workspace = StreamWorkspace(torch.device("meta"), 0)
    first = workspace.at_least(800, None)
    assert workspace.at_least(900, None) is workspace.at_least(100, 100) is first
    assert workspace.at_least(901, 950).numel() == 950
