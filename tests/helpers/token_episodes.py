"""Renderers and a scripted token-based policy for running episodes without Ray or a model."""

import asyncio
from functools import cache
from importlib.metadata import distribution

import numpy as np
import tiny

from envs.quant_desk import QuantDesk
from rollout.episode_runner import EpisodeRunner
from rollout.rendering.renderer import Renderer
from rollout.types import Completion, GroupSpec

END = "<|im_end|>"
RUNNER = EpisodeRunner(QuantDesk, Renderer(tiny.make_tokenizer()), max_tokens=60, max_context=2000, seed=0)
SPEC = GroupSpec("g", tiny.make_tasks(1, gold="72")[0], 1)


@cache
def load_trl_renderer(name, stop_text=END):
    """Return a renderer with TRL's chat template `name`, whose EOS token is `stop_text`."""
    tokenizer = tiny.make_tokenizer(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text())
    tokenizer.add_special_tokens({"eos_token": stop_text, "bos_token": "<|endoftext|>"})
    return Renderer(tokenizer)


def encode_tokens(renderer, text):
    return np.array(renderer.encode(text), np.int32)


def run_episode(completions, runner=RUNNER, spec=SPEC):
    """Return the first episode and all requests. `completions` are texts or token lists; the last one repeats."""
    requests = []

    async def generate(request):
        completion = completions[min(len(requests), len(completions) - 1)]
        requests.append(request)
        token_ids = runner.renderer.encode(completion) if isinstance(completion, str) else completion
        tokens = np.array(token_ids[: request.max_tokens], np.int32)
        return Completion(tokens, np.full(len(tokens), -1, np.float32), len(requests) + 4, len(requests) + 5)

    return asyncio.run(runner.run_group(spec, generate)).episodes[0], requests
