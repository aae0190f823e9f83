"""Writes expected.jsonl: what transformers renders from each template in this folder, and from each idiom.

pip install transformers jinja2
python make_templates.py
"""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).parent

TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": 'Is it <warm> & dry in "Zürich"? It\'s 🌤',
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": ["number", "null"], "default": 1.0}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Köln", "days": 2}},
}
USER = {"role": "user", "content": " Hi {{ 1 }} <b>&'\"\\ 你好\n"}
TURNS = [
    USER,
    {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nHello."},
    {"role": "user", "content": "Again"},
]
CONVERSATIONS: list[dict[str, Any]] = [
    {"messages": [USER]},
    {
        "messages": [{"role": "system", "content": "Be kind.\n"}, *TURNS],
        "variables": {"enable_thinking": False},
    },
    {"messages": TURNS[:2], "generation_prompt": False},
    {"messages": [USER, USER]},
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": " a "}, {"type": "text", "text": "b"}]}
        ]
    },
    {
        "messages": [
            USER,
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": CALL["id"], "name": "weather", "content": '{"warm": true}'},
        ],
        "tools": [TOOL],
    },
]

VARIABLES = {
    "text": " Éa, b,c\x1f\n",
    "items": [3, 1, 2],
    "table": {"b": [1.5, None], "a": {"é": True}, "c": {}},
}
IDIOMS = [
    "{{ '<' | safe + '<&\\'\">' + '>' }}|{{ '<' + ('>' | safe) }}|"
    "{{ '<' ~ ('>' | safe) }}|{{ items + items }}",
    "{{ text[::-1] }}|{{ text[1:3] }}|{{ text[-2] }}|{{ items[::-1] }}|{{ items[1:] }}|{{ items[:-5] }}",
    "{{ text.split() }}|{{ text.split(',') }}|{{ text.split(',', 1) }}|{{ text.rsplit(',', 1) }}",
    "{{ text.split(None, 1) }}|{{ text.rsplit(None, 1) }}|"
    "{{ text.split(sep=',', maxsplit=1) }}|{{ 'a\r\nb\n'.splitlines() }}",
    "{{ text.strip() }}|{{ text.lstrip(' É') }}|{{ text.rstrip('\n') }}|{{ text | trim }}|{{ none | trim }}",
    "{{ text.partition(',')[0] }}|{{ text.rpartition(',')[2] }}|{{ text.partition('x')[0] }}",
    "{{ text.find('b') }} {{ text.rfind(',') }} {{ text.count(',') }} "
    "{{ text | length }} {{ text.index('a') }}",
    "{{ text.startswith((' É', 'x')) }} {{ text.endswith('c') }} {{ text.replace(',', ';', 1) }}",
    "{{ text.upper() }}{{ text.lower() }}{{ 'ab cd'.title() }}"
    "{{ 'ab CD' | capitalize }}{{ 'a-b c' | title }}",
    "{{ ', '.join(['a', 'b']) }} {{ items | join }} "
    "{{ [none, true] | join('-') }} {{ '{} {}'.format(1, 'a') }}",
    "{{ table }} {{ none }} {{ true }} {{ 1.0 }} {{ 1e20 }} {{ 0.00001 }}"
    ' {{ [text, "it\'s"] }} {{ missing }}',
    "{{ ['a'] | upper }} {{ none | lower }} {{ ['a'] | replace('a', 'b') }} "
    "{{ 'aaa' | replace('a', 'b', 2) }}",
    "{{ 'a' ~ none ~ false ~ items }} {{ table | string }} {{ '%s=%d' | format('a', 1) }}",
    "{{ table | tojson }}{{ text | tojson }}{{ '<&>' | tojson }}{{ table | tojson(indent=2) }}",
    "{{ table | tojson(sort_keys=true, separators=(',', ':')) }}{{ '🦀é' | tojson(ensure_ascii=true) }}",
    "{% for key, value in table.items() %}{{ key }}={{ value }};{% endfor %}{{ table.keys() | list }}",
    "{{ table.get('x') }} {{ table.get('x', 1) }} "
    "{{ table | dictsort | map('first') | list }} {{ 'a' in table }}",
    "{{ 7 // 2 }} {{ -7 // 2 }} {{ -7 % 3 }} {{ 7 / 2 }} {{ 2 ** 5 }} "
    "{{ '-' * 3 }} {{ 2 * 3 + 1 }} {{ [1] + items }}",
    "{{ none is iterable }} {{ text is sequence }} {{ table is mapping }} "
    "{{ true is number }} {{ missing | length }}",
    "{{ none | selectattr('a') | list }}{{ missing | map('upper') | list }}{{ missing | items | list }}",
    "{{ items | sort | reject('equalto', 2) | list }} {{ items | max }} {{ missing | default('d') }}",
    "{{ [table] | map(attribute='b') | first }} "
    "{{ [table] | join(',', attribute='b') }} {{ items.index(2) }}",
    "{% for i in items if i > 1 %}{{ loop.index0 }}{{ loop.last }}"
    "{{ loop.previtem }}{% else %}none{% endfor %}",
    "{% for i in range(9, 0, -2) %}{% if i == 7 %}{% continue %}"
    "{% elif i < 4 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "{% set x = 1 %}{% for i in items %}{% set x = i %}{% endfor %}{{ x }}",
    "{% set all = namespace(x=[]) %}{% for i in items %}{% set all.x = all.x + [i] %}{% endfor %}{{ all.x }}",
    "{% macro f(n, end='.') %}{{ n }}{{ f(n - 1) if n else end }}{% endmacro %}{{ f(5) }}",
    "{% set block %}a{{ 1 }}{% endset %}{{ block | upper }}"
    "{% filter upper %}b{% endfilter %}{{ 'a\nb' | indent(2) }}",
    "  {% if true %}\r\n  a\r\n  {%+ endif %}  \n{# note #}\n {{- 'b' -}} \n\n",
    "{% generation %}a{% endgeneration %}{% raw %}{{ b }}{% endraw %}{{ 'c' 'd' }}{{ '\\u00e9\\x41\\n\\d' }}",
    "{{ bos_token }}{{ eos_token }}{{ mask_token is defined }}{{ tools is none }}{{ documents is none }}",
]


def render(template: str, conversation: dict[str, Any]) -> dict[str, str]:
    try:
        text = TOKENIZER.apply_chat_template(
            conversation["messages"],
            tools=conversation.get("tools"),
            chat_template=template,
            add_generation_prompt=conversation.get("generation_prompt", True),
            tokenize=False,
            **conversation.get("variables", {}),
        )
    except TemplateError as error:
        return {"raised": str(error)}
    return {"text": str(text)}


TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_file=str(HERE.parent / "tokenizers/llama/tokenizer.json"), bos_token="<s>", eos_token="</s>"
)

if __name__ == "__main__":
    rows = []
    for path in sorted(HERE.glob("*.jinja")):
        rows += [{"file": path.name} | turns | render(path.read_text(), turns) for turns in CONVERSATIONS]
    idioms = {"messages": [{"role": "user"}], "variables": VARIABLES}
    rows += [{"source": source} | idioms | render(source, idioms) for source in IDIOMS]
    lines = [json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n" for row in rows]
    (HERE / "expected.jsonl").write_text("".join(lines))
