"""An Inspect task with a tool, for Inspect's own Python. It prints how each sample ended.

The arguments are the model's name, and a JSON list of extra request fields, one for each sample.
"""

import json
import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver, use_tools
from inspect_ai.tool import tool


@tool
def run():
    async def execute(command: str):
        """Pretend to run a command.

        Args:
            command: The command.
        """
        return f"ran {command}"

    return execute


@solver
def one_step():
    async def solve(state, generate):
        return await generate(state, tool_calls="single", extra_body=state.metadata)

    return solve


name, bodies = sys.argv[1], json.loads(sys.argv[2])
task = Task([Sample("Hi", metadata=x) for x in bodies], solver=[use_tools(run()), one_step()])
options = {"temperature": 0, "max_tokens": 8, "max_retries": 0, "display": "none"}
(log,) = eval(task, model=f"openai-api/ours/{name}", **options)
assert not log.error, log.error.traceback
ends = [
    (x.output.stop_reason, [message.text for message in x.messages if message.role == "tool"])
    for x in log.samples
]
print(json.dumps([log.status, ends]))
