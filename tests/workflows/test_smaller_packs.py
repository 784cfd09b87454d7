import numpy as np

from feelscope.engine.collecting import Span
from feelscope.engine.loading import load_model
from feelscope.models.chat import Chat
from feelscope.models.checkpoint import Checkpoint
from feelscope.reading.projector import Prepared, Projector


def test_running_out_of_memory_never_raises_the_usual_pack_size(tiny, monkeypatch, caplog):
    for name in ("CPU_MAX_TOKENS", "DEFAULT_MAX_TOKENS"):
        monkeypatch.setattr(f"feelscope.engine.forward.{name}", 50)
    model = load_model(Checkpoint(tiny()))
    spans = [Span(np.array([1] * 400 + [token] * 40), 400) for token in (2, 3, 4)]
    failed = Prepared(None, [], spans, model.pack([span.tokens for span in spans], 1000), None, [])
    Projector(model, Chat(Checkpoint(tiny())), 1000, {}, None)._smaller_packs(failed)
    assert "packs of 50 tokens" in caplog.text
