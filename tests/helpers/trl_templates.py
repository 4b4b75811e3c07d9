"""Renderers for the chat templates in the installed TRL package, and messages to render."""

import json
import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import tiny

from envs.messages import Message, ToolCall
from rollout.rendering.renderer import Renderer

TEMPLATE_DIRECTORY = Path(distribution("trl").locate_file("trl/chat_templates"))
NAMES = sorted(path.stem for path in TEMPLATE_DIRECTORY.glob("*.jinja"))
IMAGE_ONLY_NAMES = {name for name in NAMES if re.fullmatch(r"(idefics\d|llava_next|smolvlm)(_training)?", name)}
# The stop tokens that models declare in generation_config.json, in addition to the template's end of turn.
DECLARED_STOP_TEXTS = {
    "gptoss": ["<|call|>"],
    "gemma4": ["<|tool_response>"],
    "diffusion_gemma": ["<|tool_response>"],
    "olmo3": ["<|im_end|>"],
    "glm": ["<|user|>", "<|observation|>"],
}
CONTROL_TOKEN = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|</assistant>|<end_of_\w+>")
PROPERTIES = {
    "code": {"type": "string", "description": "A."},
    "digits": {"type": "string", "description": "B."},
    "items": {"type": "array", "description": "C."},
    "limit": {"type": "integer", "description": "D."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["code"]}
TOOLS = [{"type": "function", "function": {"name": "run-code", "description": "Runs.", "parameters": PARAMETERS}}]
ARGUMENTS = {
    "code": "print('é', \"a <think>\")\n  a < b",
    "digits": "10",
    "items": [True, None, {"x": "y"}],
    "limit": -3,
}
CALLS = (
    ToolCall("call00001", "run-code", json.dumps(ARGUMENTS, ensure_ascii=False)),
    ToolCall("call00002", "run-code", '{"code": "x"}'),
)
USER = Message("user", "Go on")


@cache
def load_renderer(name, **template_args):
    template = (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text()
    tokenizer = tiny.make_tokenizer(template)
    stop_texts = [text for prefix, texts in DECLARED_STOP_TEXTS.items() if name.startswith(prefix) for text in texts]
    control_tokens = sorted({*CONTROL_TOKEN.findall(template), *stop_texts})
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": control_tokens})
    return Renderer(tokenizer, tokenizer.convert_tokens_to_ids(stop_texts), template_args)
