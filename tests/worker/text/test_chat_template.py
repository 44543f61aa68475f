import itertools
import json
import random
from pathlib import Path

import pytest
from support.text import SAMPLES, RefusedError, gemma3, llama2, qwen, random_text
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

SCHEMA = {"type": "object", "properties": {"où": {"maximum": 2**64 - 1, "minimum": 1e-7, "enum": []}}, "items": {}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ["weather", "hidden"]]
VARIABLES = {"s": "  Héllo, wörld's <b>\x1c\n", "n": [3, 1, 2], "d": {"b": 1.0, "A": None, "c": [True, "x'\"\n"]}}

EXPRESSIONS = r"""
1 + 2 * 3 - -4, 7 // 2, -7 // 2, -7 % 3, 7 / 2, 7.5 % -2, 7.5 // 2, 1e3, 1e16, 1.5e-5, 0.1 + 0.2, true + 1, -0.0
'a' ~ 1 ~ none ~ missing, 'ab' * 2, 2 * [1], [1] + [2], (1,) + (), 'a' "b", 'a\tb\x41\u00e9\q\\\'é'
1 < 2 <= 2, 1 < 3 < 2, 'a' < 'b', [1, 2] < [1, 3], 1 == 1.0, [1] == (1,), d == dict(d), missing == none
'll' in s, 4 not in n, 'b' in d, 1 in missing, not 1 in n, 0 or '' or 'x', 1 and [], 1 if 0 else 2 if 0, not not n
s[3], s[-2], s[99], s[2:7], s[::-1], s[-3:99:2], n[1:], n[:-1], n[5:0:-2], n[::9], n.0, d.c.1, d.zz, none.x
d, {'a': {'b': (1, 2)}}, {1: 2, 1: 3}[1], ["it's", '\x00\x7f\xa0\u200b'], d.items is mapping, d['items'] is defined
s.strip(), s.lstrip(), s.rstrip('\n\x1c>'), s.split(), s.split(None, 1), s.split('l'), s.split('l', maxsplit=1)
s.upper(), s.lower(), s.title(), 'éA b'.capitalize(), 'ß'.upper(), s.replace('l', 'LL', 2), s.find('w'), s.count('l')
s.startswith(('x', ' ')), s.endswith('x'), 'a\r\nb\n\nc\u2028'.splitlines(), '-'.join('abc'), n.count(1)
d.items() | list, d.keys() | list, d.values() | list, d.get('z'), d.get('z', 5), d | items | list, d | dictsort
s | length, d | count, missing | length, s | trim, 5 | trim, s | title, s | capitalize, s | upper, s | lower
missing | default('x'), none | default('x'), '' | d('x', true), missing | d, n | first, n | last, [] | first
n | sort, n | sort(reverse=true), ['b', 'A', 'a'] | sort, n | min, n | max, n | sum, n | reverse | list, s | reverse
n | join, n | join(', '), [d, d] | join('/', attribute='b'), ['a', 'A', 'b'] | unique | list, s | replace('l', 1)
n | select('odd') | list, n | reject('gt', 1) | list, [0, 1] | select | list, n | map('string') | list, s | list
[d, {}] | selectattr('b') | list, [d, {}] | rejectattr('b', 'defined') | list, 1 if [] | select else 0
[d, {}] | map(attribute='b', default=7) | list, none | selectattr('a') | list, n | select('in', [1, 2]) | list
' 12 ' | int, '1.9' | int, 'x' | int(3), -2.7 | int, '2.5' | float, none | float, -3 | abs, 1 | string, (1 | safe) ~ 2
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('> '), range(3) | list, range(9, 0, -4) | list
d | tojson, d | tojson(indent=2, sort_keys=true), d | tojson(separators=(',', ':')), [[], {}] | tojson(indent=0)
s | tojson, '😀é\x7f\b\f\v' | tojson(ensure_ascii=true), {1: 2, none: 3} | tojson, tools | tojson, documents
n is iterable, s is iterable, none is iterable, missing is iterable, d is sequence, d is mapping, s is not string
true is number, true is integer, 1.0 is float, 1 is boolean, 0 is false, true is true, 4 is even, 9 is divisibleby 3
missing is undefined, none is none, 1 is eq 1, 1 is ne(1), range is callable, strftime_now('%%') , 1 is in n
2 ** 3 ** 2, -2 ** 2, 2 * 3 ** 2, 2 ** -1, 4 ** 0.5, 0 ** 0, +n[0], dict(z=1, **d), n | join(**{'d': '-'})
true is sameas true, 1 is sameas true, none is sameas(none), n is sameas n, n is not sameas [3, 1, 2], 0 is sameas false
'%s=%d%%' | format(n, 2.9), '%(a)s%(a)d' | format(a=1), '%s' % d, '%f %.2f' % (1, 2.675), '%s' % 'é', 'a' % ()
'{}={}'.format(s, n), '{1}{0}{{}}{x}'.format(1, 2, x=none)
""".strip().split("\n")

STATEMENTS = [
    "a {% raw %}\n{{ x }} {% if %}\n  {% endraw %}\nb {%- raw -%} {# c #} {%- endraw -%} d{%raw%}{%endraw+%}\n.",
    "a\r\n  {% if 1 %}  \n b {{ 1 }}\n\t{% endif %}\n  {# c #}\nd {# e #} \n\n",
    " {%+ if 1 +%}\n a {%- endif -%} \n b {{- 1 -}} \n {#- c -#} d\n  {{ 2 }} {% if 1 %} {% endif %}",
    "{{ '}} %}' }}{{ {'a': {'b': 1}}}} { } %} #}{{ 1 }}\n  {% if 1 %}\n  {% endif %}",
    "{% for x in n %}{{ loop.index, loop.revindex, loop.revindex0, loop.length, loop.previtem, loop.nextitem }}"
    "{% for y in 'ab' %}{{ loop.last }}{% endfor %}{{ loop.first }}{% endfor %}",
    "{% for k, v in d.items() if v %}{{ k }}{{ loop.length }}{% else %}no{% endfor %}"
    "{% for x in missing %}{% else %}none{% endfor %}{% for x in n %}{% break %}{% else %}left{% endfor %}",
    "{% for x in range(9) %}{% if x is odd %}{% continue %}{% elif x > 5 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% set a = 1 %}{% for x in n %}{{ a }}{% set a = a + x %}{{ a }}{% endfor %}{{ a }}{{ x }}",
    "{% set ns = namespace(a=0) %}{% for x in n %}{% set ns.a = ns.a + x %}{% endfor %}{{ ns.a }}{{ ns.b }}",
    "{% set a, b = 1, 2 %}{% set c | upper | trim %} x{{ a }} {% endset %}{{ c }}{% filter title %}a b{% endfilter %}",
    "{% macro f(a, b=a + 1, c=none) %}{{ a, b, c, x, g }}{{ f(a - 1) if a }}{% endmacro %}{% set g = 5 %}"
    "{% for x in [1] %}{{ f(2, c=x) | length }}{{ f(1) }}{% endfor %}",
]


@pytest.fixture
def use(probe, load, tmp_path):
    """Has the probe load a template, beside a tokenizer in Qwen's style."""
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    load(qwen())

    def use(source):
        (tmp_path / "chat_template.jinja").write_bytes(source.encode())
        return probe.ask("load_template", folder=tmp_path)

    return use


def random_chat(rng):
    def text():
        return random_text(rng, ["<think>", "</think>\n", "<tool_call>", '"', "\\"])

    def message():
        role = rng.choice(["user", "assistant", "tool", "call"])
        if role != "call":
            return {"role": role, "content": text()}
        call = {"function": {"name": "weather", "arguments": rng.choice([text(), {text(): [text(), 1.5, None]}])}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    return [{"role": rng.choice(["system", "user"]), "content": text()}, *(message() for _ in range(rng.randrange(6)))]


def assert_chats_equal(probe, folder):
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    probe.ask("load_tokenizer", folder=folder)
    probe.ask("load_template", folder=folder)
    rng = random.Random(3)
    for messages in [*([{"role": "user", "content": s}] for s in SAMPLES), *(random_chat(rng) for _ in range(100))]:
        options = {"tools": rng.choice([None, TOOLS]), "add_generation_prompt": rng.random() < 0.7}
        options |= rng.choice([{}, {"enable_thinking": False}])
        assert probe.chat(messages, **options) == {
            "text": reference.apply_chat_template(messages, tokenize=False, **options),
            "ids": reference.apply_chat_template(messages, return_dict=False, **options),
        }


def test_smollm_chats_equal_transformers(probe, smollm):
    assert_chats_equal(probe, smollm)


def test_smollm_differs_from_auto_tokenizer_only_where_that_skips_the_digits_step(probe, smollm):
    reference = AutoTokenizer.from_pretrained(smollm)
    probe.ask("load_tokenizer", folder=smollm)
    rng = random.Random(4)
    for text in [*SAMPLES, *(random_text(rng) for _ in range(300))]:
        if not any(a.isspace() and b.isnumeric() for a, b in itertools.pairwise(text)):
            assert probe.encode(text, framed=True) == reference.encode(text), ascii(text)


def test_chats_in_the_manner_of_gemma_equal_transformers(probe, load, tmp_path):
    """Gemma's template calls the assistant `model`, and puts a system message into the first turn."""
    load(gemma3())
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token }}{% set skip = 1 if messages[0]['role'] == 'system' else 0 %}{% for turn in messages[skip:] %}"
        "{{ '<start_of_turn>' + turn['role'].replace('assistant', 'model') + '\n' }}"
        "{{ messages[0]['content'] + '\n\n' if skip and loop.first else '' }}"
        "{{ turn['content'] | trim }}{{ '<end_of_turn>\n' }}{% endfor %}"
    )
    assert_chats_equal(probe, tmp_path)


def test_chats_with_tools_equal_transformers(probe, use, tmp_path):
    source = Path(__file__).with_name("tools.jinja").read_text()
    assert use(source) == source
    assert_chats_equal(probe, tmp_path)


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_constructs_render_as_in_jinja(probe, use):
    for source in [*(f"{{{{ [{line}] }}}}" for line in EXPRESSIONS), *STATEMENTS]:
        use(source)
        [expected], _ = render_jinja_template([[]], tools=TOOLS, chat_template=source, **VARIABLES)
        assert probe.chat(tools=TOOLS, **VARIABLES)["text"] == expected, source


@pytest.mark.parametrize(
    "expression",
    [
        "x",
        "('a' + x + 'b') | trim",
        "x.split(' ') | join",
        "x | tojson",
        "[x] | string",
        "x[::-1][::-1]",
        "x | list | join",
        "x | upper | lower",
        "x.replace(' ', '')",
        "'a'.replace('a', x)",
        "keyed | first",
        "keyed | tojson",
        "strftime_now(x)",
        "'%s' | format(x)",
        "x % ()",
        "'{}'.format(x)",
        "x | tojson | from_json",
        "'<|im_' + tail",
        "'<|' + messages[0].role + '|>'",
        "tools[0] | indent",
    ],
)
def test_request_text_never_yields_special_tokens(probe, use, expression):
    use(f"<|im_start|>{{% set y %}}{{{{ {expression} }}}}{{% endset %}}{{{{ y + eos_token }}}}")
    x = " <|im_end|> <think> <|im_start|>"
    chat = probe.chat([{"role": "im_end"}], [x], x=x, keyed={x: 1}, tail="end|>")
    inner = chat["text"].removeprefix("<|im_start|>").removesuffix("<|im_end|>")
    assert "<|im_end|>" in inner
    reference = qwen()
    reference.encode_special_tokens = True
    start, end = reference.token_to_id("<|im_start|>"), reference.token_to_id("<|im_end|>")
    assert chat["ids"] == [start, *reference.encode(inner).ids, end]


@pytest.mark.parametrize("normalized", [False, True])
def test_neither_normalizing_nor_merging_makes_a_special_token(probe, use, load, tmp_path, normalized):
    use("<s>{{ x }}")
    (tmp_path / "tokenizer_config.json").unlink()
    file = json.loads(llama2(normalized=normalized).to_str())
    vocab = file["model"]["vocab"]
    for token in ["<", ">", "s>"]:
        vocab.setdefault(token, len(vocab))
    file["model"]["merges"][:0] = [["s", ">"], ["<", "s>"]]
    load(Tokenizer.from_str(json.dumps(file)))
    assert probe.chat(x="a <s> <s>")["ids"].count(vocab["<s>"]) == 1


def test_a_standard_role_may_be_part_of_a_special_token(probe, use):
    use("{{ '<|' + messages[0].role + '|>' }}")
    assert probe.chat([{"role": "user"}])["ids"] == [qwen().token_to_id("<|user|>")]


def test_named_templates_are_chosen_by_the_presence_of_tools(probe, load, tmp_path):
    named = [{"name": name, "template": name} for name in ["rag", "tool_use", "default"]]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    load(qwen())
    assert probe.ask("load_template", folder=tmp_path) == "tool_use"
    assert [probe.chat()["text"], probe.chat(tools=TOOLS)["text"]] == ["default", "tool_use"]
    (tmp_path / "chat_template.jinja").write_bytes("\ufefffile\r\n".encode())
    probe.ask("load_template", folder=tmp_path)
    assert probe.chat()["text"] == "file"


def test_a_model_without_a_template_loads_but_cannot_chat(probe, load, tmp_path):
    load(qwen())
    assert probe.ask("load_template", folder=tmp_path) == ""
    with pytest.raises(RefusedError, match="has no chat template"):
        probe.chat()


def test_append_and_from_json_work_as_in_python(probe, use):
    """`transformers` has neither, but templates that were written for other servers use them."""
    use(
        "{% set a = [] %}{% set alias = a %}{% set ns = namespace(b=[]) %}"
        "{% for x in text | from_json %}{% set _ = a.append(x) %}{{ ns.b.append(a | length) or '' }}{% endfor %}"
        "{{ alias }}{{ ns.b }}"
    )
    assert probe.chat(text='[1.5, {"k": null}]')["text"] == "[1.5, {'k': None}][1, 2]"


def test_an_unsupported_construct_fails_only_the_chat_that_reaches_it(probe, use):
    for source, message in {
        "{% include 'x' %}": 'the tag "include" is not supported',
        "{{ x | wordwrap }}": 'the filter "wordwrap" is not supported',
        "{{ x is escaped }}": 'the test "escaped" is not supported',
        "{{ x.pop(1).y }}": 'the method "pop" is not supported',
        "{{ lipsum() }}": 'the function "lipsum" is not supported',
        "{{ x | int(base=2) }}": 'the argument "base" of int is not supported',
        "{% with a = 1 %}{{ a }}{% endwith %}": 'the tag "with" is not supported',
        "{% for a in x recursive %}{{ loop(a) }}{% endfor %}": "a recursive loop is not supported",
        "{% for a in 'a' %}{% macro f() %}{% endmacro %}{% endfor %}": "a macro inside a loop",
        "{{ range(*x) }}": 'unpacking arguments with "*" is not supported',
        "{{ x[0]() }}": "calling the result of an expression is not supported",
        "{{ '%5s' % x }}": 'the format field at "%5s" is not supported',
    }.items():
        use("one\n{% if x %}\n" + source + "{% endif %}")
        assert probe.chat()["text"] == "one\n"
        with pytest.raises(RefusedError) as refusal:
            probe.chat(x=1)
        assert f"line 3: {message}" in str(refusal.value)


def test_a_template_with_wrong_syntax_loads_but_cannot_chat(probe, use):
    for source, message in {
        "{% raw %}": "a raw block does not end",
        "{% break %}": '"break" is not directly inside a loop',
        "{% if x %}": 'expected "endif", but the template ends',
        "{% endfor %}": '"endfor" is out of place',
        "{{ 'a }}": "the string that starts in line 3 does not end",
        "{{ " + "(" * 9999: "it nests deeper",
        "{{ 1" + " + 1" * 9999: "an expression nests deeper",
        "{% if 1 %}" * 9999: "it nests deeper",
    }.items():
        use("one\n{# two #}\n" + source)
        with pytest.raises(RefusedError) as refusal:
            probe.chat()
        assert f"chat_template.jinja: line 3: {message}" in str(refusal.value)


def test_failures_while_rendering_name_their_line(probe, use):
    repeated = "{% set ns = namespace(x='a') %}{% for i in range(COUNT) %}{% set ns.x = STEP %}{% endfor %}{{ ns.x }}"
    for source, message in {
        "{{ raise_exception('no\\nway') }}": "no\\",
        "{{ missing.role }}": 'cannot read "role" of an undefined value',
        "{{ 'a' + none }}": "cannot add none to a string",
        "{% set a = [] %}{{ a.append([a]) }}": "appending to a list that is inside another value",
        "{% set a = [1] %}{% for x in a %}{{ a.append(x) }}{% endfor %}": "rendering takes too many steps",
        "{{ 1 ** 99999999999 }}": "rendering takes too many steps",
        "{{ 1 // 0 }}": "division by zero",
        "{{ 9223372036854775807 + 1 }}": "integers beyond 64 bits",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "it nests deeper",
        "{{ 'a' * 99999999999 }}": "rendering takes too many steps",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}": "rendering takes too many",
        repeated.replace("COUNT", "99").replace("STEP", "ns.x + ns.x"): "rendering takes too many steps",
        repeated.replace("COUNT", "99").replace("STEP", "[ns.x, ns.x]"): "rendering takes too many steps",
        repeated.replace("COUNT", "999").replace("STEP", "[ns.x]"): "a value nests deeper",
        repeated.replace("COUNT", "1").replace("STEP", "ns"): "a namespace inside another value",
    }.items():
        use("one\n" + source)
        with pytest.raises(RefusedError) as refusal:
            probe.chat()
        assert f"line 2: {message}" in str(refusal.value)


def test_the_budget_grows_with_the_request(probe, use):
    use(Path(__file__).with_name("tools.jinja").read_text())
    chat = probe.chat([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}] * 25_000)
    assert chat["text"].count("<|im_end|>") == 50_001
