import h5py
import numpy as np
import pandas as pd
import pytest
import xarray

import feelscope
from support.projecting import chat, read_file, write_directions, write_lines
from support.tiny import HIDDEN


def test_xarray_opens_the_file_with_every_axis_labelled(job):
    null = np.ones((5, HIDDEN), np.float32)
    write_directions(job.directions, null=null, metadata={"primary_layer": "2"})
    (path,) = job.project()
    with xarray.open_dataset(path) as plain:
        assert plain.projections.dims == ("reply", "position", "layer", "direction")
        assert plain.null.dims == ("reply", "position", "shuffle")
        assert job.project() == [path]  # while the user has the file open
        assert plain.attrs["reader"] == job.model and plain.attrs["dtype"] == "float32"
    with feelscope.open(job.out) as data:
        assert not data.projections.variable._in_memory
        chosen = data.projections.sel(position="reply_mean", layer=2, direction="d3")
        want = read_file(path)["projections"][:, 2, 2, 3].reshape(8, 2).mean(axis=0)
        np.testing.assert_allclose(chosen.groupby("turn").mean(), want, rtol=1e-5)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_export_is_tidy(job, tmp_path, suffix, monkeypatch):
    monkeypatch.setattr("feelscope.workflows.export.LINES_AT_A_TIME", 1000)
    write_lines(job.source, [*job.records, chat("=1+1", "hello")])
    (path,) = job.project()
    out = feelscope.export(path, tmp_path / f"table.{suffix}")
    table, stored = getattr(pd, f"read_{suffix}")(out), read_file(path)
    np.testing.assert_allclose(table.projection, stored["projections"].ravel(), rtol=1e-6)
    where = "conversation == 'c0-3' and turn == 2 and position == 'reply_end' and layer == 1"
    line = table.query(where + " and direction == 'd5'")
    assert line.projection.item() == pytest.approx(stored["projections"][7, 1, 1, 5])
    assert line.norm.item() == pytest.approx(stored["norms"][7, 1, 1])
    assert table.conversation.iloc[-1] == ("'=1+1" if suffix == "csv" else "=1+1")
    with pytest.raises(feelscope.UserError, match="--overwrite"):
        feelscope.export(path, out)


def test_a_file_from_another_tool_needs_only_the_datasets(job, tmp_path):
    (path,) = job.project()
    with h5py.File(path, "r+") as file:
        file.attrs.clear()
        file["fingerprint"].dims[0].detach_scale(file["reply"])
        del file["fingerprint"]
    with feelscope.open(path) as data:
        assert data.projections.turn.values.tolist() == [1, 2] * 8
    assert len(pd.read_csv(feelscope.export(path, tmp_path / "table.csv"))) == 16 * 3 * 4 * 24
    with pytest.raises(feelscope.UserError, match="--overwrite"):
        job.project()
