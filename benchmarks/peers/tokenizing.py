"""Tokenizing 10 MB beside Hugging Face's `tokenizers`, whose ids must be the same.

The text is Debian's `fortunes`, shuffled and repeated, with a saying on each line. flatgrad's time
is the whole `run` command on a model that only hands its tokens on: it starts, reads the tokenizer
and the text, pads, and saves the ids. The peer's is `encode_batch_fast` alone, on the same cores,
with the tokenizer loaded and the lines in memory. The ids are also compared on seeded strings of
awkward Unicode.
"""

import json
import random
import time
import unicodedata
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from benchmarks.common.harness import Bench, Table

REPOSITORIES = {
    "MiniLM": "Xenova/all-MiniLM-L6-v2",
    "multilingual BERT": "google-bert/bert-base-multilingual-cased",
    "GPT-2": "openai-community/gpt2",
    "RoBERTa": "FacebookAI/roberta-base",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2 with Qwen's steps": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "T5": "google-t5/t5-small",
    "XLM-R": "FacebookAI/xlm-roberta-base",
}
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = [
    *" " * 12,
    *"\t\n\r\x0b\x00\x7f\x85\xa0\xad\u200b\u2028\u3000\ufeff\ufffd.,!'\"-_$<>019x",
    *"\u0130\xdf\u03a3\ufb01\u2460\uff21\xbd\u6771\u30bf\ud55c\u2581\U00020000",
    *("\r\n", "'s", "'LL", "the", "WORLD", "e\u0301", "\u0323\u0307", "\u1112\u1161\u11ab"),
    *("\uff76\uff9e", "\U0001f469\u200d\U0001f52c", "<s>", "<mask>", "[MASK]", "<|endoftext|>"),
]


def awkward_texts(count: int) -> list[str]:
    chance, old = random.Random(0), unicodedata.ucd_3_2_0
    known = [chr(c) for c in range(0x30000) if old.category(chr(c)) not in ("Cn", "Cs", "Co", "Lo")]
    return [
        "".join(chance.choice(known if chance.random() < 0.1 else PIECES) for _ in range(size % 24))
        for size in range(count)
    ]


def sayings(size: int) -> list[str]:
    files = sorted(each for each in Path("/usr/share/games/fortunes").iterdir() if not each.suffix)
    entries = [entry for file in files for entry in file.read_text(errors="ignore").split("\n%\n")]
    lines = [" ".join(entry.split()) for entry in entries if 0 < len(entry.strip()) < 300]
    chance, chosen = random.Random(0), []
    while size > 0:
        chosen.append(chance.choice(lines))
        size -= len(chosen[-1].encode()) + 1
    return chosen


def tokenizer_file(name: str) -> Path:
    file = Path(hf_hub_download(REPOSITORIES[name], "tokenizer.json"))
    if "Qwen" not in name:
        return file
    tokenizer = Tokenizer.from_file(str(file))
    words = pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated")
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, spelling])
    tokenizer.save("restyled.json")
    return Path("restyled.json")


def differing(ids: list[list[int]]) -> int:
    """How many rows of ids.npz are other than `ids`."""
    with np.load("ids.npz") as saved:
        rows = zip(saved["input_ids"], saved["attention_mask"].sum(1), ids, strict=True)
        return sum(row[:length].tolist() != wanted for row, length, wanted in rows)


def table(bench: Bench) -> Table:
    names = ["input_ids", "attention_mask"]
    inputs = [{"name": name, "dtype": "int64", "shape": [-1, -1]} for name in names]
    Path("model.json").write_text(json.dumps({"inputs": inputs, "outputs": names}))
    lines, awkward = sayings(10_000_000), awkward_texts(2000)
    Path("large.txt").write_text("\n".join(lines))
    Path("awkward.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in awkward))
    Path("small.txt").write_text("One line.")
    short = "flatgrad, for one line", "`tokenizers`, to load"
    yield ["Tokenizer", "flatgrad", "`tokenizers`", "Speed-up", *short]
    for name in bench.picked(REPOSITORIES):
        file = tokenizer_file(name)
        command = "run model.json -o ids.npz --tokenizer", file, "-i"
        start = time.perf_counter()
        peer = Tokenizer.from_file(str(file))
        loading = time.perf_counter() - start
        peer.no_padding()
        start = time.perf_counter()
        encoded = peer.encode_batch_fast(lines)
        theirs = time.perf_counter() - start
        small = min(bench.run(*command, "small.txt").seconds for _ in range(bench.rounds))
        ours = min(bench.run(*command, "large.txt").seconds for _ in range(bench.rounds))
        wrong = differing([each.ids for each in encoded])
        bench.run(*command, "awkward.jsonl")
        wrong += differing([each.ids for each in peer.encode_batch(awkward)])
        bench.expect(wrong == 0, f"{name}: {wrong} texts have other ids")
        times = f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}"
        yield [name, *times, f"{1e3 * small:.0f} ms", f"{1e3 * loading:.0f} ms"]
