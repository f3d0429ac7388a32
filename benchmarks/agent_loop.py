"""Have a model finish a task of three dependent tool calls, through each official client at once.

Run it as `python -m benchmarks.agent_loop`. It fails unless every client's task is finished, and every turn after the
first is served from the prefix cache.
"""

import argparse
import json
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path

from batching.types.step import PAGE_TOKENS
from benchmarks.agent_clients import CLIENTS, AgentClient, ToolCall, Turn

SERVER = Path(__file__).parents[1] / "server.py"
MAX_TURNS = 8
READ_FILE = {
    "name": "read_file",
    "description": "Read a file.",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
}


class Task:
    """A Task asks for a code that is three files away. Each file gives the random name of the next."""

    def __init__(self, seed: str) -> None:
        *numbers, code = random.Random(seed).sample(range(100_000, 1_000_000), 4)
        first, second, third = (f"{number}.txt" for number in numbers)
        self.question = f"Read files, starting with {first}, until you find the door code. Then tell me the code."
        self.answer = str(code)
        self._files = {
            first: f"The code is not here. Read {second} next.",
            second: f"The code is not here. Read {third} next.",
            third: f"The door code is {code}.",
        }

    def run_tool(self, call: ToolCall) -> str:
        if call.name != READ_FILE["name"]:
            return "There is no such tool."
        return self._files.get(call.arguments.get("path"), "There is no such file.")


def run_agent(name: str, client: AgentClient, task: Task) -> list[Turn]:
    """Runs tools until the model calls none, and prints a row for each turn."""
    turns = []
    for number in range(1, MAX_TURNS + 1):
        turn = client.next_turn()
        turns.append(turn)
        calls = [f"{call.name}({json.dumps(call.arguments)})" for call in turn.tool_calls]
        reply = " ".join([*turn.text.split(), *calls])
        cells = name, number, turn.prompt_tokens, turn.cached_tokens, turn.completion_tokens, reply
        print(f"| {' | '.join(map(str, cells))} |\n", end="", flush=True)  # one write, as threads share the output
        if not turn.tool_calls:
            break
        client.add_results([(call, task.run_tool(call)) for call in turn.tool_calls])
    return turns


def find_faults(turns: list[Turn], answer: str) -> list[str]:
    faults = []
    last = turns[-1]
    is_call = last.tool_calls or "<tool_call>" in last.text  # after text, a call to a made-up tool stays text
    if is_call or answer not in last.text:
        faults.append(f"the last turn does not answer {answer}")
    for number, (earlier, turn) in enumerate(pairwise(turns), 2):
        expected = earlier.prompt_tokens // PAGE_TOKENS * PAGE_TOKENS  # only full pages are cached
        if turn.cached_tokens < expected:
            faults.append(f"turn {number} had {turn.cached_tokens} cached tokens, of the {expected} sent before")
    return faults


def check_client(name: str, url: str, arguments: argparse.Namespace) -> list[str]:
    task = Task(f"{arguments.seed} {name}")  # its own, so that no other client fills the cache for it
    client = CLIENTS[name](url, arguments.model, [READ_FILE], task.question, arguments.reasoning)
    return find_faults(run_agent(name, client, task), task.answer)


@contextmanager
def serving(model: str) -> Iterator[str]:
    command = [sys.executable, SERVER, "--model", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            ready = re.match(r"Ready at (\S+)", server.stdout.readline())
            if not ready:
                sys.exit("error: the server did not start")
            yield ready[1]
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--url", help="of a running server, such as http://127.0.0.1:8000; by default one is started")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--reasoning", action="store_true", help="leave reasoning at the template's default")
    parser.add_argument("--seed", type=int, default=0, help="of the tools' results")
    arguments = parser.parse_args()

    server = nullcontext(arguments.url) if arguments.url else serving(arguments.model)
    with server as url, ThreadPoolExecutor(len(arguments.clients)) as pool:
        print(f"| Client | Turn | Prompt tokens | Cached | Reply tokens | Reply |\n{'|---' * 6}|", flush=True)
        checks = {name: pool.submit(check_client, name, url, arguments) for name in arguments.clients}

    print()
    failed = False
    for name, check in checks.items():
        faults = [repr(check.exception())] if check.exception() else check.result()
        print(f"{name}: FAILED: {'; '.join(faults)}" if faults else f"{name}: passed")
        failed |= bool(faults)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
