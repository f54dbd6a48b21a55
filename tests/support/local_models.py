"""Model directories for the tests of `local:`, with the tokenizer of SmolLM2."""

import json
import shutil
import subprocess
import sys
from array import array
from math import prod
from os import environ
from pathlib import Path
from random import Random

from reactive_chat.models.local import process

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FRANCE_PROMPT = "What is the capital of France?"
STORY_PROMPT = "Write a very long story about a lighthouse keeper."
VOCABULARY_SIZE, HIDDEN_SIZE = 49152, 32


def get_snapshot_directory():
    from huggingface_hub import try_to_load_from_cache

    return Path(try_to_load_from_cache(MODEL_NAME, "config.json")).parent


def get_worker_process(directory):
    return process._workers[str(directory)].process


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_tiny_model(directory, context_size=64, **generation_config):
    """Save a model with random weights, which in practice never generates an end-of-sequence token."""
    directory.mkdir(parents=True, exist_ok=True)
    for name in "config.json", "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(get_snapshot_directory() / name, directory / name)
    edit_json(
        directory / "config.json",
        hidden_size=HIDDEN_SIZE,
        intermediate_size=HIDDEN_SIZE,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        max_position_embeddings=context_size,
    )
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": 2} | generation_config))
    projections = [f"self_attn.{name}" for name in "qkvo"] + [f"mlp.{n}" for n in ("gate", "up", "down")]
    norms = "norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"
    shapes = {"embed_tokens": [VOCABULARY_SIZE, HIDDEN_SIZE]} | dict.fromkeys(norms, (HIDDEN_SIZE,))
    shapes |= {f"layers.0.{name}_proj": [HIDDEN_SIZE, HIDDEN_SIZE] for name in projections}
    random, header, data = Random(0).random, {}, b""
    for name, shape in shapes.items():
        tensor = array("f", [random() - 0.5 for _ in range(prod(shape))]).tobytes()
        offsets = [len(data), len(data) + len(tensor)]
        header[f"model.{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += tensor
    encoded = json.dumps(header).encode()
    (directory / "model.safetensors").write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)
    return f"local:{directory}"


def start_script(code, prelude="", **env):
    preamble = (
        f"from reactive_chat import *\nmodel = chat_model('local:{MODEL_NAME}')\nSTORY = {STORY_PROMPT!r}\n"
    )
    return subprocess.Popen(
        [sys.executable, "-W", "error", "-c", prelude + preamble + code],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=environ | env,
        process_group=0,
    )
