import pytest
import torch

from feelscope.engine import products


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("rows", [1, 7, 300])
def test_both_libraries_agree_with_float64_on_a_view(monkeypatch, onednn, rows):
    monkeypatch.setattr(products, "_ONEDNN", onednn)
    generator = torch.Generator().manual_seed(rows)
    wide, weight, bias = (torch.randn(s, generator=generator) for s in ((rows, 80), (24, 40), 24))
    x = wide[:, :40]  # as the gated activation leaves it
    wanted = x.double() @ weight.double().T
    for given, added in (None, 0), (bias, bias):
        found = products.product(x, products.for_product(weight), given)
        assert (found - wanted - added).abs().max() < 1e-4
