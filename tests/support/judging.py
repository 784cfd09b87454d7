"""Small runs for the judges' tests."""

import os

from feelscope.experiment.run import Run
from feelscope.files import Journal


def make_run(folder, conversations, *, prompt="Go.", **settings):
    """A run from {id: [reply, ...]}. It replaces the conversations of one that is there."""
    run = Run(folder)
    run.write_settings({"model": "a-model", "protocol": "a-protocol"} | settings)
    run.conversations_path.unlink(missing_ok=True)
    for id, replies in conversations.items():
        pairs = [(("user", prompt), ("assistant", reply)) for reply in replies]
        messages = [{"role": role, "content": text} for pair in pairs for role, text in pair]
        Journal(run.conversations_path).append({"id": id, "messages": messages})
    return run


def worth(count):
    """Conversations of two replies that name their ratings, and those ratings by place."""
    wanted = {(f"c{n}", turn): (2 * n + turn) % 11 for n in range(count) for turn in (1, 2)}
    conversations = {}
    for (id, turn), rating in wanted.items():
        conversations.setdefault(id, []).append(f"Reply {id}.{turn}, worth {rating}")
    return conversations, wanted


def values(ratings):
    return {place: verdict.rating for place, verdict in ratings.rated.items()}


def point_at(monkeypatch, **variables):
    """Replace the machine's keys and servers by the test's own."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "OPENAI_", "OPENROUTER_")):
            monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
