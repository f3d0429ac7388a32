"""Trains tests/data/tiny-mtp, a hybrid Qwen3.5 with an MTP head, and converts it. The README there has the command."""

import argparse
import shutil
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.support.drafts import TINY_MTP, TINY_MTP_GGUF, mtp_states, new_mtp_head, save_with_head
from tests.support.files import ANSWERS, TINY
from tests.writers.gguf import convert

SIZES = {"vocab_size": 384, "hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 1024}
SIZES |= {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
SIZES |= {"linear_num_key_heads": 2, "linear_key_head_dim": 16, "linear_num_value_heads": 4}
SIZES |= {"linear_value_head_dim": 16, "linear_conv_kernel_dim": 4, "tie_word_embeddings": False}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
TOOLS = [{"type": "function", "function": {"name": "get_weather"}}]
STEPS = 300
DEPTH = 3  # the head learns to follow its own states this far


def conversations(tokenizer):
    """Their tokens, padded, and the same with -100 for all that is not a reply."""
    tokens, labels = [], []
    for question, answer in ANSWERS.items():
        tools = TOOLS if "tool_call" in answer else None
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
        reply = tokenizer.encode(answer + tokenizer.eos_token, add_special_tokens=False)
        tokens.append(torch.tensor(prompt + reply))
        labels.append(torch.tensor([-100] * len(prompt) + reply))
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(tokens, batch_first=True), pad(labels, batch_first=True, padding_value=-100)


def losses(model, head, tokens, labels):
    """The model's, and then the head's at each depth."""
    states = model.model(tokens, use_cache=False).last_hidden_state
    found = [F.cross_entropy(model.lm_head(states[:, :-1]).mT, labels[:, 1:])]
    for depth in range(1, DEPTH + 1):
        states = mtp_states(head, tokens[:, depth:], states[:, :-1], first_position=depth)
        found.append(F.cross_entropy(model.lm_head(states[:, :-1]).mT, labels[:, depth + 1 :]))
    return torch.stack(found)


def train(tokenizer):
    torch.manual_seed(0)
    ends = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id}
    config = AutoConfig.for_model("qwen3_5_text", **SIZES | ends, rope_parameters=ROPE)
    model = AutoModelForCausalLM.from_config(config)
    head = new_mtp_head(model)
    optimizer = torch.optim.AdamW([*model.parameters(), *head.layers.parameters()], betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=STEPS, cycle_momentum=False)
    batch = conversations(tokenizer)
    for step in range(STEPS):
        found = losses(model, head, *batch)
        optimizer.zero_grad()
        found.sum().backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 49:
            print(step + 1, found.tolist(), flush=True)
    return model, head


def use_converter(source):
    """It needs the gguf package of its own source, and ours has been imported already."""
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True)
    source = parser.parse_args().source
    use_converter(source)
    model, head = train(AutoTokenizer.from_pretrained(TINY))
    save_with_head(model.bfloat16(), head.bfloat16(), TINY_MTP)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY / name, TINY_MTP)
    convert(source, TINY_MTP, TINY_MTP_GGUF, "--outtype", "q8_0", "--model-name", "tiny-mtp")


if __name__ == "__main__":
    main()
