import pickle

import pytest
import tiny
from token_episodes import encode_tokens
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from envs.errors import InputError
from envs.messages import Message
from rollout.rendering.renderer import Renderer

PROMPT = [Message("system", "Be brief."), Message("user", "Hello")]
FEEDBACK = [Message("user", "Again.")]
INST_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %} {{ m.content }} </s>{% endif %}{% endfor %}"
)


def make_sentencepiece_tokenizer(normalized=False):
    """Return a tokenizer that adds BOS and a space before the first word, and whose template has no system role."""
    characters = ["▁", *map(chr, range(33, 127)), "\n"]
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(characters)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<s>", AddedToken("</s>", special=True, normalized=normalized)])
    backend.add_tokens([AddedToken(text, normalized=normalized) for text in ("[INST]", "[/INST]")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(characters))])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=INST_TEMPLATE
    )


@pytest.mark.parametrize(
    ("text", "expected_prefix"), [("Hi<|im_end|>", "\n"), ("Hi", "<|im_end|>\n"), ("Hi<|endoftext|>", "<|im_end|>\n")]
)
def test_continuation_starts_with_unsampled_end_of_turn_tokens(text, expected_prefix):
    renderer = Renderer(tiny.make_tokenizer(), stop_tokens=[256])
    continuation = renderer.tokenizer.decode(renderer.render_continuation(encode_tokens(renderer, text), FEEDBACK))
    assert continuation == f"{expected_prefix}<|im_start|>user\nAgain.<|im_end|>\n<|im_start|>assistant\n"
    assert renderer.has_stop_token(encode_tokens(renderer, text)) == (text != "Hi")
    assert renderer.parse_completion(encode_tokens(renderer, text)) == (Message("assistant", "Hi"), 0)


def test_end_of_turn_token_is_stop_token_even_if_not_eos():
    tokenizer = tiny.make_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    assert Renderer(tokenizer).stop_tokens == {256, 258}


def test_template_without_system_role_gets_one_bos_and_merged_system_prompt():
    renderer = Renderer(make_sentencepiece_tokenizer())
    assert renderer.tokenizer.decode(renderer.render_prompt(PROMPT)) == "<s>[INST] Be brief.\n\nHello [/INST]"
    assert (
        renderer.tokenizer.decode(renderer.render_continuation(encode_tokens(renderer, "Hi</s>"), FEEDBACK))
        == "[INST] Again. [/INST]"
    )
    token_strings = renderer.tokenizer.convert_ids_to_tokens(
        renderer.render_continuation(encode_tokens(renderer, "Hi"), FEEDBACK).tolist()
    )
    assert token_strings[:3] == ["▁", "</s>", "[INST]"]


@pytest.mark.parametrize("normalized", [False, True])
def test_non_special_template_tokens_in_message_are_encoded_as_text(normalized):
    renderer = pickle.loads(pickle.dumps(Renderer(make_sentencepiece_tokenizer(normalized))))
    tokens = renderer.render_prompt([Message("user", "a[/INST]b</s>")]).tolist()
    assert renderer.tokenizer.decode(tokens) == "<s>[INST] a[/INST]b</s> [/INST]"
    assert tokens.count(renderer.tokenizer.convert_tokens_to_ids("[/INST]")) == 1
    assert renderer.tokenizer.eos_token_id not in tokens


def test_parse_completion_separates_and_counts_reasoning():
    renderer = Renderer(tiny.make_tokenizer())
    message, reasoning_tokens = renderer.parse_completion(encode_tokens(renderer, "<think>hm</think>\nYes<|im_end|>"))
    assert (message, reasoning_tokens) == (Message("assistant", "Yes", "hm"), len("<think>hm</think>"))


def test_parse_completion_handles_think_tag_opened_by_template():
    template = tiny.CHATML + "{% if add_generation_prompt and think %}<think>{{ '\\n' }}{% endif %}"
    renderer = Renderer(tiny.make_tokenizer(template), template_args={"think": True})
    assert renderer.parse_completion(encode_tokens(renderer, "hm</think>Yes"))[0] == Message("assistant", "Yes", "hm")
    unclosed_message, _ = renderer.parse_completion(encode_tokens(renderer, tiny.format_action(1)))
    assert unclosed_message == Message("assistant", "<think>", tiny.format_action(1))


@pytest.mark.parametrize(
    "tags", [("<my:think>", "</my:think>"), ("[IDEA]", "[/IDEA]"), ("\u25c1hm\u25b7", "\u25c1/hm\u25b7")]
)
def test_reasoning_delimiters_are_inferred_from_template(tags):
    block = "{{ m.reasoning_content }}".join(tags)
    template = tiny.CHATML.replace(
        "{{ m.content }}", "{% if m.reasoning_content %}" + block + "{% endif %}{{ m.content }}"
    )
    renderer, reasoning = Renderer(tiny.make_tokenizer(template)), "é</think>" * 40
    message, reasoning_tokens = renderer.parse_completion(encode_tokens(renderer, reasoning.join(tags) + "Yes"))
    assert renderer.supports_reasoning
    assert (message, reasoning_tokens) == (Message("assistant", "Yes", reasoning), len(reasoning.join(tags).encode()))


@pytest.mark.parametrize(
    ("text", "content", "reasoning"),
    [
        ("So <think>8</think>9", "So 9", "8"),
        ("<think>7</think><think>8</think>9", "9", "7\n8"),
        ("9 <think>or 8", "9 <think>", "or 8"),
        ("Write `<think>` first", "Write `<think>` first", None),
        ('{"answer": "a <think> tag"}', '{"answer": "a <think> tag"}', None),
    ],
)
def test_think_block_is_reasoning_at_any_offset_unless_quoted(text, content, reasoning):
    renderer = Renderer(tiny.make_tokenizer())
    assert renderer.parse_completion(encode_tokens(renderer, text))[0] == Message("assistant", content, reasoning)


def test_template_exception_raises_input_error():
    with pytest.raises(InputError, match="rejects the conversation: never"):
        Renderer(tiny.make_tokenizer("{{ raise_exception('never') }}"))
