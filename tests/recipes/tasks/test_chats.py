"""Which tokens of a conversation are learned, and what happens to one that is too long."""

import json
import re
from collections import Counter
from importlib import resources

import pytest

from oddfleet.config.errors import Error
from oddfleet.recipes.readers.formats import Fields
from oddfleet.recipes.tasks.tokenizer import HubTokenizer
from tests.recipes.tasks.running import load, sample
from tests.recipes.tasks.test_language import predicted

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
trl = pytest.importorskip("trl.chat_template_utils")

TEMPLATES = {
    path.name.removesuffix(".jinja"): path.read_text(encoding="utf-8")
    for path in sorted((resources.files("trl") / "chat_templates").iterdir())
    if path.name.endswith(".jinja")
}
USUAL = ["qwen3", "llama3_1", "glm4moe", "gemma3", "gptoss", "smollm2", "smolvlm"]
ONLY_PARTS = ["idefics2", "idefics3", "llava_next", "smolvlm"]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
TOOL = {"name": "add", "description": "Adds", "parameters": {"type": "object", "properties": {}}}


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


CONVERSATIONS = {
    "plain": {"messages": turns("think: hi", "hi", "Again?", "hi")},
    "reasoning": {
        "messages": [
            *turns("Why?"),
            {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "thinking": "Hm."},
        ]
    },
    "tools": {
        "tools": [{"type": "function", "function": TOOL}],
        "messages": [
            *turns("Add 2."),
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "name": "add", "tool_call_id": "abcdefghi", "content": "2"},
            {"role": "assistant", "content": "Two."},
        ],
    },
}


def byte_tokenizer(template=None):
    """The template's markers, such as <|im_end|>, are special tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", template or ""))))
    special = {"bos_token": "<s>", "eos_token": "</s>", "cls_token": "<s>", "sep_token": "</s>", "mask_token": "<m>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **special)


def encode(inner, record):
    return HubTokenizer(inner).encode_chat(Fields().parse(record, "here")[1], Counter())


def learned(template, messages):
    inner = byte_tokenizer(template)
    return [inner.decode(ids[is_reply]) for ids, is_reply in encode(inner, {"messages": messages})]


@pytest.mark.parametrize(
    "name", [name if name in USUAL else pytest.param(name, marks=pytest.mark.thorough) for name in TEMPLATES]
)
def test_the_learned_tokens_are_those_of_trl(name):
    inner = byte_tokenizer(TEMPLATES[name])
    try:
        template = trl.get_training_chat_template(inner, require_prefix_preservation=False)
    except ValueError:  # TRL ships it, and has no marks for it.
        assert re.findall(r"[QA]\d", "".join(learned(TEMPLATES[name], turns("Q1", "A1", "Q2", "A2")))) == ["A1", "A2"]
        return
    for kind, record in CONVERSATIONS.items():
        options = {"chat_template": template, "tools": record.get("tools"), "return_assistant_tokens_mask": True}
        messages = record["messages"]
        if name.removesuffix("_training") in ONLY_PARTS:  # As TRL prepares them for these models' processors.
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        try:
            expected = inner.apply_chat_template(messages, **options)
        except Exception:  # The template has no use for this kind of conversation.
            with pytest.raises(Error, match="chat template"):
                encode(inner, record)
            continue
        written = inner.decode(expected["input_ids"]).partition("Add 2.")[2]
        if not any(expected["assistant_masks"]) or (kind == "tools" and written.count("2") < 2):
            with pytest.raises(Error, match=r"would leave out `tool|marks no token"):
                encode(inner, record)
            continue
        ((ids, is_reply),) = encode(inner, record)
        assert (ids.tolist(), is_reply.tolist()) == (expected["input_ids"], expected["assistant_masks"]), kind


@pytest.mark.parametrize("name", USUAL)
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("weightless", [1, 3, 5])
def test_a_reply_of_weight_0_is_not_learned_under_a_known_or_an_edited_template(name, known, weightless):
    messages = turns("Q1", "A1", "Q2", "A2", "Q3", "A3")
    messages[weightless]["weight"] = 0
    text = "".join(learned(TEMPLATES[name] + "{# edited #}" * (not known), messages))
    assert re.findall(r"[QA]\d", text) == [messages[index]["content"] for index in (1, 3, 5) if index != weightless]


def test_an_unknown_template_that_rewrites_earlier_replies_gets_a_row_for_each():
    messages = turns("think", "hi", "more", "hi")
    messages[1]["reasoning_content"] = "first"
    assert learned(TEMPLATES["qwen3"] + "{# edited #}", messages) == [
        "<think>\nfirst\n</think>\n\nhi<|im_end|>\n",
        "<think>\n\n</think>\n\nhi<|im_end|>\n",
    ]


OPENERS = "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|bot|>' }}CONTENT{% endfor %}"
MARKED = "{% if m.role == 'user' %}CONTENT{% else %}{% generation %}CONTENT{% endgeneration %}{% endif %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (OPENERS, "a<|user|>b<|user|>"),
        (OPENERS.replace("CONTENT", MARKED), "a<|user|>b<|user|>"),
        ("{% for m in messages %}{{ m.role }}: CONTENT{% endfor %}", "a</s>b</s>"),
    ],
    ids=["as GLM's", "with marks", "without special tokens"],
)
def test_a_stop_token_is_learned_where_the_template_ends_no_reply(template, expected):
    header = "<|bot|>" if "<|bot|>" in template else "assistant: "
    template += "{% if add_generation_prompt %}" + header + "{% endif %}"
    assert learned(template.replace("CONTENT", "{{ m.content }}"), turns("q", "a", "r", "b")) == [expected]


def test_what_a_template_would_leave_out_is_refused_or_counted():
    inner, notes = byte_tokenizer(TEMPLATES["smollm2"]), Counter()
    with pytest.raises(Error, match=r"here: .* would leave out `tool_calls`"):
        encode(inner, CONVERSATIONS["tools"])
    HubTokenizer(inner).encode_chat(Fields().parse(CONVERSATIONS["reasoning"], "here")[1], notes)
    assert "lose their reasoning" in str(notes)


@pytest.fixture
def unequal_chats(tmp_path):
    pairs = [("q", "short"), ("q", "long " * 20), ("question " * 40, "lost"), ("q", "held")]
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps({"messages": turns(*p)}) + "\n" for p in pairs))
    return path


def test_the_default_length_holds_the_longest_conversation(unequal_chats):
    task = load(data=unequal_chats)
    assert predicted(task, task.train) == b"short\n" + b"long " * 20 + b"\nlost\n"
    assert task.length == len("user:\n" + "question " * 40 + "\nassistant:\nlost\n") - 1


def test_a_long_conversation_loses_its_end_and_is_counted(unequal_chats):
    task = load(data=unequal_chats, length=28)
    assert predicted(task, task.train) == b"short\nlong long "
    assert all(bytes(ids.tolist()).startswith(b"user:\nq\n") for ids, _ in task.train)
    assert "1 conversations lose their end" in task.overview
    assert "1 conversations dropped" in task.overview
    assert "assistant:\n  [[short\n  ]]" in task.overview
    with pytest.raises(Error, match=r"no reply to train on begins within.*larger --length"):
        load(data=unequal_chats, length=10)


def test_samples_continue_as_many_held_out_prompts_as_asked(unequal_chats):
    options = {"data": unequal_chats, "eval_data": str(unequal_chats)}
    assert sample(load(**options, samples=2)).count("user:\nq\nassistant:\n") == 2
    assert sample(load(**options, samples=0)) is None
