"""The launch commands of docs/sglang.md, as SGLang's own parser resolves them."""

import argparse
import os
import re
import shlex
from pathlib import Path
from unittest import mock

from sglang.srt import runtime_context
from sglang.srt.server_args import ServerArgs

from ..small_models import ARCHITECTURES, YARN, small_config
from .stand_ins import IS_OLD, PLATFORM

PAGE = Path(__file__).resolve().parents[2] / "docs" / "sglang.md"
REAL_SIZES = {
    "glm": {"num_attention_heads": 64, "max_position_embeddings": 202752, "index_topk_pattern": "FF"},
    "deepseek": {"num_attention_heads": 128, "max_position_embeddings": 163840},
}


def documented() -> dict[str, list[str]]:
    """Each command's words, by the crash that it had."""
    script = re.search(r"```sh\nSPEC=\"(.*?)\"\n(.*?)```", PAGE.read_text(), re.DOTALL)
    lines = script[2].replace("\\\n", " ").replace("$SPEC", script[1]).splitlines()
    if not IS_OLD:  # SGLang renamed it, as the page says
        lines = [re.sub(r"--dp (\d+) --enable-dp-attention", r"--attn-dp-size \1", line) for line in lines]
    commands = [words for line in lines if (words := shlex.split(line, comments=True))]
    return dict(zip(("context limit", "ragged", "overlap"), commands, strict=True))


def publish(command: list[str], folder: Path, *more: str, **model_settings: object) -> ServerArgs:
    """Makes this process one of the launch's. The model is a configuration alone, with the real attention sizes."""
    name = "glm" if any("GLM" in word for word in command) else "deepseek"
    settings = REAL_SIZES[name] | {
        "architectures": [f"{ARCHITECTURES[name]}ForCausalLM"],
        "dtype": "bfloat16",
        "num_key_value_heads": REAL_SIZES[name]["num_attention_heads"],
        "index_topk": 2048,
        "rope_parameters": YARN | {"original_max_position_embeddings": 65536},
    }
    small_config(name, **(settings | model_settings)).save_pretrained(folder)
    return resolve(command, folder, *more)


def resolve(command: list[str], folder: Path, *more: str) -> ServerArgs:
    """The same, for the configuration that `folder` has."""
    start = command.index("python")
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    platform = [f"--{key.replace('_', '-')}={value}" for key, value in PLATFORM.items()]
    with mock.patch.dict(os.environ, (word.split("=") for word in command[:start])):
        words = [*command[start + 3 :], "--model-path", str(folder), *platform, *more]
        arguments = ServerArgs.from_cli_args(parser.parse_args(words))
        runtime_context.publish(arguments, role="test")
    return arguments
