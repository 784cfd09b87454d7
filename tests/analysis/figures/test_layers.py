import numpy as np
import pytest
from PIL import Image

from feelscope.analysis.figures.layers import change_by_turn, save_layer_turn_map
from feelscope.errors import UserError
from feelscope.experiment.run import Run
from support.simulate import World


def test_a_map_shows_change_within_conversations_not_who_is_left():
    conversation, turn = np.array(["a", "a", "a", "b", "b"]), np.array([3, 1, 2, 1, 2])
    profile = np.array([[4, 0], [1, 0], [2, 0], [100, 7], [103, 7.0]])
    table = change_by_turn(profile, conversation, turn, [5, 9])
    assert table.to_dict("list") == {5: [0, 2, 3], 9: [0, 0, 0]}


def test_a_planted_rise_is_red_in_the_upper_layers_at_the_last_turn(tmp_path):
    world = World(0, layers=6)
    rows = world.rows("rejection", 30, 4)
    (path,) = Run(world.write(tmp_path / "run", rows, 3 * rows.turn)).projections()
    picture = Image.open(save_layer_turn_map(path, tmp_path / "map.v1")).convert("RGB")
    top, bottom = (picture.getpixel((0.8 * picture.width, y * picture.height)) for y in (0.15, 0.8))
    assert top[0] > 2 * top[2] and min(bottom) > 200
    assert "desperate at prompt_end" in (tmp_path / "map.v1.svg").read_text()
    with pytest.raises(UserError, match="has no 'glee', only desperate"):
        save_layer_turn_map(path, tmp_path / "map", direction="glee")
