"""The parts of scripts/gpu_check that need a GPU, at a small size."""

import pytest

from tests import families

pytestmark = [pytest.mark.cuda, pytest.mark.thorough]


def test_the_mixture_is_replayed_from_its_graph_with_the_same_losses():
    from benchmarks.gpu_families import captured_mixture

    config = families.tiny_config("qwen3_moe", num_hidden_layers=1).to_dict()
    sizes = {key: value for key, value in config.items() if key.startswith(("num_", "hidden_size", "moe_", "head_dim"))}
    rows = [row for row in captured_mixture(sizes, length=8) if "speed" not in row.what]
    assert len(rows) == 4
    assert [row.row() for row in rows if not row.is_met] == []
