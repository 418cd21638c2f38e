"""A language model whose next word follows from its last word alone."""

import json
from pathlib import Path

import numpy as np

import flatgrad

CONTROLS = ["<|im_start|>", "<|im_end|>"]
WORDS = [*CONTROLS, "?", "the", "cat", "sat", "on", "mat", "assistant", "tit", "wren", "\x1b[2J"]
FOLLOWERS = {
    "the": {"cat": 0.75, "mat": 0.25},
    "cat": {"sat": 1},
    "sat": {"on": 1},
    "on": {"the": 1},
    "assistant": {"tit": 1},
    "tit": {"wren": 1},
    "mat": {"\x1b[2J": 1},
}


def write(folder):
    """Gives the model's path. Any word that is not above is followed by the stop token."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    table = np.full((len(WORDS), len(WORDS)), -50, np.float32)
    for row, word in zip(table, WORDS, strict=True):
        for follower, share in FOLLOWERS.get(word, {"<|im_end|>": 1}).items():
            row[WORDS.index(follower)] = np.log(share)
    net = flatgrad.Builder()
    ids = net.input("input_ids", [-1, -1], "int64")
    rows = net.apply("gather", net.parameter("words", np.eye(len(WORDS), dtype=np.float32)), ids)
    net.output(net.apply("matmul", rows, net.parameter("head.weight", table)), name="logits")
    net.build().save(folder / "model.onnx")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "added_tokens": [
            {"id": place, "content": word, "special": True} | flags
            for place, word in enumerate(CONTROLS)
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordPiece",
            "unk_token": "?",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word: place for place, word in enumerate(WORDS)},
        },
    }
    config = {"architectures": ["ToyForCausalLM"], "eos_token_id": 1, "n_positions": 64}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "model.onnx"
