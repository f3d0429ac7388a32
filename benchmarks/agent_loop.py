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
# While it reasons, SmolLM3 ends a task with a call, and makes up a tool for that if it has none.
FINAL_ANSWER = {
    "name": "final_answer",
    "description": "Give the user the answer.",
    "parameters": {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]},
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
        if call.name == FINAL_ANSWER["name"]:
            return "Ignored: call this tool alone, once you know the answer."
        if call.name != READ_FILE["name"]:
            return "There is no such tool."
        return self._files.get(call.arguments.get("path"), "There is no such file.")


def final_answer(turn: Turn) -> str | None:
    """What a turn tells the user, if it ends the task."""
    if [call.name for call in turn.tool_calls] == [FINAL_ANSWER["name"]]:
        return turn.tool_calls[0].arguments["answer"]
    return None if turn.tool_calls else turn.text


def run_agent(name: str, client: AgentClient, task: Task) -> list[Turn]:
    """Runs tools until the model answers, and prints a row for each turn."""
    turns = []
    for number in range(1, MAX_TURNS + 1):
        turn = client.next_turn()
        turns.append(turn)
        calls = [f"{call.name}({json.dumps(call.arguments)})" for call in turn.tool_calls]
        reply = " ".join([*turn.text.split(), *calls])
        cells = name, number, turn.prompt_tokens, turn.cached_tokens, turn.completion_tokens, reply
        print(f"| {' | '.join(map(str, cells))} |\n", end="", flush=True)  # one write, as threads share the output
        if final_answer(turn) is not None:
            break
        client.add_results([(call, task.run_tool(call)) for call in turn.tool_calls])
    return turns


def find_faults(turns: list[Turn], answer: str) -> list[str]:
    faults = []
    said = final_answer(turns[-1]) or ""
    if "tool_call>" in said or answer not in said:  # a malformed call stays text
        faults.append(f"the last turn does not answer {answer}")
    for number, (earlier, turn) in enumerate(pairwise(turns), 2):
        expected = earlier.prompt_tokens // PAGE_TOKENS * PAGE_TOKENS  # only full pages are cached
        if turn.cached_tokens < expected:
            faults.append(f"turn {number} had {turn.cached_tokens} cached tokens, of the {expected} sent before")
    return faults


def check_client(name: str, url: str, arguments: argparse.Namespace) -> list[str]:
    task = Task(f"{arguments.seed} {name}")  # its own, so that no other client fills the cache for it
    tools = [READ_FILE, FINAL_ANSWER] if arguments.reasoning else [READ_FILE]
    client = CLIENTS[name](url, arguments.model, tools, task.question, arguments.reasoning)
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
