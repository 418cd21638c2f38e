"""`flatgrad generate` on ONNX Runtime GenAI's files, beside that and llama.cpp.

llama.cpp is timed if `llama-bench` is on the PATH. It gets the same weights in its own format.
"""

import json
import os
import shutil
import time
from pathlib import Path

import gguf
import onnxruntime_genai as genai
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from benchmarks.common.genai import SMOLLM, genai_folder
from benchmarks.common.harness import Bench, Table, run

SHORT, LONG, NEW = 8, 512, 96  # Tokens.
THREADS = len(os.sched_getaffinity(0))
# A model that counts goes on for as long as it may.
NUMBERS = ", ".join(map(str, range(100, 999)))
GGUF_TYPES = {"fp32": ["F32", "F16"], "int4": ["Q4_0"]}

Rates = tuple[float, float]  # Tokens a second: of the prompt, and of those that follow.


def ours(bench: Bench, folder: Path, prompt: str) -> Rates:
    flags = f"--no-chat --json --max-tokens {NEW} --prompt"
    found = json.loads(bench.run("generate", folder / "model.onnx", flags, [prompt]).out)
    bench.expect(len(found["tokens"]) == NEW, f"flatgrad stopped early on {folder.name}")
    return found["prompt_tokens"] / found["prompt_seconds"], found["tokens_per_second"]


def onnx_runtime(folder: Path, tokens: list[int], threads: int | None) -> Rates:
    config = genai.Config(str(folder))
    if threads:
        options = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
    model = genai.Model(config)
    settings = genai.GeneratorParams(model)
    length = len(tokens) + NEW
    settings.set_search_options(max_length=length, min_length=length, do_sample=False)
    generator = genai.Generator(model, settings)
    start = time.perf_counter()
    generator.append_tokens(tokens)
    read = time.perf_counter()
    while not generator.is_done():
        generator.generate_next_token()
    return len(tokens) / (read - start), (NEW - 1) / (time.perf_counter() - read)


def write_gguf(kind: str) -> None:
    """Only for timing: it has no tokenizer, and its heads are not in llama.cpp's order."""
    net = AutoModelForCausalLM.from_pretrained(SMOLLM)
    config, writer = net.config, gguf.GGUFWriter("model.gguf", "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in net.named_parameters():
        stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        array = gguf.quantize(weight.detach().float().numpy(), stored)
        writer.add_tensor(str(names.get_name(name, [".weight"])), array, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def llama_cpp(bench: Bench, kind: str, length: int) -> Rates:
    with bench.folder(f"gguf-smollm-{kind}", lambda: write_gguf(kind)):
        common = f"llama-bench -m model.gguf -o json -r 1 -t {THREADS}"
        prompt, rest = (
            json.loads(run(common, flags).out)[0]["avg_ts"]
            for flags in (f"-p {length} -n 0", f"-p 0 -n {NEW} -d {length}")
        )
    return prompt, rest


def rates_of(bench: Bench, precision: str, length: int) -> dict[str, Rates]:
    folder = genai_folder(bench, precision)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode(NUMBERS).ids[:length]
    rates = {
        "flatgrad": ours(bench, folder, tokenizer.decode(tokens)),
        "ONNX Runtime GenAI": onnx_runtime(folder, tokens, None),
        f"the same on {THREADS} threads": onnx_runtime(folder, tokens, THREADS),
    }
    for kind in GGUF_TYPES[precision] if shutil.which("llama-bench") else []:
        rates[f"llama.cpp, {kind}"] = llama_cpp(bench, kind, length)
    return rates


def table(bench: Bench) -> Table:
    yield ["File", "Engine", f"After {SHORT} tokens", f"After {LONG}", f"Reading those {LONG}"]
    for precision in bench.picked(GGUF_TYPES):
        short, long = (
            [rates_of(bench, precision, length) for _ in range(bench.rounds)]
            for length in (SHORT, LONG)
        )
        best = {
            engine: [
                max(each[engine][place] for each in rounds)
                for rounds, place in ((short, 1), (long, 1), (long, 0))
            ]
            for engine in short[0]
        }
        for engine, rates in best.items():
            pairs = zip(rates, best["flatgrad"], strict=True)
            ratio = "" if engine == "flatgrad" else " ({:.2f})"
            yield [precision, engine, *(f"{r:.0f}{ratio.format(own / r)}" for r, own in pairs)]
