"""Requests whose drafts are accepted about half of the time."""

import re

PROMPT = [40, 41, 41, 40, 40, 41, 40, 41, 41, 41, 40, 40, 40, 41] * 2
# Of two tokens, any three have come before, and a draft token is often right and often wrong.
COIN = {"logit_bias": {40: 100, 41: 100}, "temperature": 1.5, "seed": 1}


def fates(server):
    found = re.findall(r'drafted_tokens_total{fate="(\w+)"} (\S+)', server.http.get("/metrics").text)
    return {fate: float(count) for fate, count in found}


def completion(server, prompt=PROMPT, **fields):
    answer = server.post("completions", **{"prompt": prompt, "max_tokens": 60, "ignore_eos": True} | COIN | fields)
    return answer.raise_for_status().json()


def texts(server, prompt=PROMPT, **fields):
    return [choice["text"] for choice in completion(server, prompt, **fields)["choices"]]
