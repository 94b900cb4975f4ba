"""Writes tests/fixtures/text/templates.json: what transformers makes of small Jinja templates."""

import json
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import _compile_jinja_template

OUTPUT = Path(__file__).resolve().parents[1] / "fixtures" / "text" / "templates.json"

VARIABLES = {
    "people": [
        {"name": "bo", "age": 31, "pets": ["cat"]},
        {"name": "Al", "age": 7, "pets": [], "title": None},
        {"name": "Cy", "age": 31, "pets": ["eel", "owl"], "title": "dr"},
    ],
    "schema": {"type": "array", "items": {"b": 1.5, "A": [True, None, {}], "é": 'x"\n\x01🙂'}},
    "words": " \u3000naïve  café\n日本語\x1c",
    "nothing": None,
}

# Each is printed on its own. Those that raise must fail in Baton too.
EXPRESSIONS = r"""
1 + 2 * 3 - 4, (1 + 2) * 3, 2 ** 3 ** 2, -2 ** 2, 2 ** -1, 7 / 2, 6 / 3, +3, - -3, true + 1
7 // 2, -7 // 2, 7 // -2, -7 % 3, 7 % -3, 7.5 // 2, -7.5 % 2, 5 // -1, -3 | abs, -2.5 | abs
0.1 + 0.2, 1e16, 1e15, 1e-5, 0.0001, 100.0, -0.0, 1.5e300, 123456789.125
1 ~ 2 * 3, 'a' ~ none ~ missing ~ [1], 'ab' * 2, 2 * [0], 'a' * -1, [1] + [2], 'a' 'b' "c"
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, true == 1, 'a' < 'b', [1, 2] < [1, 3], [1] <= [1, 0], 2 >= 3
{'a': [1]} == {'a': [1]}, {'a': 1} != {'b': 1}, missing == absent, missing == none, '' == none
'af' in words, 'x' not in words, 2 in [1, 2], 'type' in schema, 1 in missing, not 1 in [1]
0 or 'a', 1 and [], none or none, not '', not not 2, 1 if 0 else 2 if 0 else 3, 1 if 0
0 and missing.a, 1 or missing.a, 'a' if true else missing.a
'\n\t\\\'\x41\u00e9\U0001f642\101\q', "it's", 'a"b', '\'"', '\x7f\xa0\u200b', '}} %}'
people[0].name, people.1['age'], people[-1].pets.0, people[3], people[0].title, nothing.a
words[2], words[-2], words[2:7], words[::-1], words[:-3:2], words[9:2:-3], words[50:], ''[0:]
[1, 2, 3, 4][1:], [1, 2, 3][::-1], [1, 2, 3][-9:9], [1, 2, 3][2:1], [1, 2, 3][none:2], [1,]
schema['items'], schema.items is callable, {}['items'] is defined, {'a': {'b': {}}}
words.strip(), words.lstrip(), words.rstrip(), 'xéaéx'.strip('éx'), words | trim, 5 | trim
words.split(), words.split(none, 1), 'a,b,,c'.split(','), 'a,b,c'.split(',', maxsplit=1)
'a,b,c'.rsplit(',', 1), words.rsplit(none, 1), ''.split(), ''.split(','), 'aaa'.rsplit('aa')
'a\r\nb\n\nc\n'.splitlines(), '-'.join(['a', 'b']), 'aaa'.count('aa'), words.find('café')
'ab'.startswith('a'), 'ab'.endswith(('x', 'b')), 'a'.startswith('ab'), 'a'.endswith('')
'aXbX'.replace('X', '--'), 'aaa' | replace('a', 'b', 2), 'Éß'.upper(), 'ÉA' | lower
"it's a-b" | title, "it's a-b".title(), 'hELLO wORLD' | capitalize, 'a'.find('b')
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('> ')
schema.get('type'), schema.get('x'), schema.get('x', 1), schema.keys() | list
schema.values() | first, schema | items | map('first') | list, missing | items | list
schema['items'] | dictsort | map('first') | join, {'a': 2, 'b': 1} | dictsort(by='value') | tojson
words | length, people | count, schema | length, missing | length, 'ab' | list, [] | first
people | map(attribute='name') | join(', '), people | join('/', attribute='pets.0')
people | map(attribute='title', default='-') | list, [' a '] | map('trim') | list
people | selectattr('age', 'equalto', 31) | map(attribute='name') | list
people | rejectattr('title', 'defined') | list, people | selectattr('pets') | list | length
[0, 1, 2, 3] | select | list, range(6) | reject('odd') | list, nothing | select | list
[1, 2, 3] | select('in', [2, 3]) | list, [1, 2, 3] | select('gt', 1) | sum, [1, 2] | last
people | sort(attribute='name') | join(attribute='name'), ['b', 'C', 'a'] | sort(true, true)
people | sort(attribute='age', reverse=true) | join(attribute='name'), people | sum('age')
[3, 1, 2] | min, (people | max(attribute='age')).name, ['a', 'A', 'b'] | unique | list
'abc' | reverse, [1, 2] | reverse | list, range(2, 9, 3) | list, range(3, 0, -1) | list
missing | default('a'), nothing | default('a'), '' | d('a', true), missing | default
'12' | int, ' 3.9 ' | int, 'x' | int, 'x' | int(7), 2.9 | int, '2' | float, none | float
1 | string + 'a', [none] | string, '<b>' | safe ~ '', dict(a=1), dict({'a': 1}, b=2)
dict(a=1, **{'b': 2}), 'a,b,c'.split(**{'sep': ',', 'maxsplit': 1})
schema | tojson, 1.0 | tojson, [] | tojson(indent=2), 'é\x7f🙂' | tojson(ensure_ascii=true)
schema | tojson(indent=2), schema | tojson(separators=(',', ':'), sort_keys=true)
missing is defined, missing is undefined, nothing is none, 1 is not none, range is defined
1 is number, true is number, true is integer, 1.0 is float, 0 is boolean, 0 is false, true is true
'' is string, schema is mapping, '' is iterable, 1 is iterable, schema is sequence
4 is even, 9 is divisibleby 3, 1 is eq(1), 1 is ne 1, 1 is lt 2, 2 is le 1, 1 is in [1]
namespace(a=1) is mapping, strftime_now('%%') , strftime_now('%Y') | length
missing.a
missing[0]
'a' + 1
'a' + nothing
'a' + missing
1 / 0
1 % 0
1 < 'a'
1 in 'a'
1 in nothing
nothing | length
nothing[1:]
[1][::0]
'a'.split('')
[].append(1)
schema.update({})
nothing.strip()
missing | tojson
range(1000000)
raise_exception('no')
'a' | trim(1, 2)
'a' | replace('a')
1 +
(1
'a
""".strip().split("\n")

STATEMENTS = [
    "",
    "plain { text } %}\n\n",
    "a\r\nb\rc\r\n",
    "  {% if true %}\n  a\n  {% endif %}\n  b {% if true %} c {% endif %} \nd",
    "a \n {%- if true -%} \n b \n {%- endif %}\n\n c \n {{- 1 -}} \n d\n  {{ 2 }}\ne",
    "a\n  {%+ if true +%}\nb{% endif %}{{ 1 }}  {% if true %}c{% endif %}",
    "a\n  {# one\ntwo #}\nb {#- three -#} c {# {{ #}d{#-#} e",
    "a\n {% raw %}\n{{ b }} {% if %}\n  {% endraw %}\nc {%- raw -%} d {%- endraw -%} e",
    "{% for n in [1, 2, 3] %}{% if n == 1 %}a{% elif n == 2 %}b{% else %}c{% endif %}{% endfor %}",
    "{% for c in 'xyz' %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first,"
    " loop.last, loop.length, loop.previtem, loop.nextitem] }}{% endfor %}",
    "{% for p in people if p.age > 9 %}{{ loop.index }}/{{ loop.length }}{{ p.name }}{% endfor %}",
    "{% for p in people %}{% for q in p.pets %}{{ loop.index }}{{ q }}{% else %}-{% endfor %}"
    "{{ loop.index }}{% endfor %}{{ p }}{% for x in missing %}a{% else %}b{% endfor %}",
    "{% for k, v in schema.items() %}{{ k }}={{ v }};{% endfor %}"
    "{% for k in schema %}{{ k }}{% endfor %}"
    "{% for a, (b, c) in [[1, [2, 3]]] %}{{ a + b * c }}{% endfor %}",
    "{% for n in range(9) %}{% if n is odd %}{% continue %}{% endif %}{% if n > 4 %}{% break %}"
    "{% endif %}{{ n }}{% endfor %}{% for n in [1] %}{% break %}{% else %}e{% endfor %}",
    "{% set x = 1 %}{% for n in [1, 2] %}{{ x }}{% set x = x + n %}{{ x }}{% endfor %}{{ x }}"
    "{% if true %}{% set x = 5 %}{% endif %}{{ x }}{% set words = words | length %}{{ words }}",
    "{% set ns = namespace(total=0, seen=[]) %}{% for p in people %}"
    "{% set ns.total = ns.total + p.age %}{% set ns.seen = ns.seen + [p.name] %}{% endfor %}"
    "{{ ns.total }}{{ ns.seen }}{{ ns.other }}",
    "{% set a, b = 1, 2 %}{% set t %} x{{ a }}{% set b = 9 %} {% endset %}[{{ t }}]{{ b }}"
    "{% set u | trim | upper %} y {% endset %}{{ u }}{% filter upper %}z{% endfilter %}",
    "{% set top = 'T' %}{% macro m(a, b=a ~ '!', c=none) %}{{ top }}{{ a }}{{ b }}{{ c }}{{ n }}"
    "{% set top = 0 %}{% endmacro %}{% for n in [1] %}{{ m(1) }}{{ m(1, c=2) | length }}{{ m() }}"
    "{% endfor %}{{ top }}{{ m is defined }}",
    "{% macro f(n) %}{{ n }}{% if n %}{{ g(n - 1) }}{% endif %}{% endmacro %}"
    "{% macro g(n) %}({{ f(n) }}){% endmacro %}{{ f(3) }}",
    "a{% generation %}b{% set x = 1 %}{% endgeneration %}c{{ x }}",
    "{% if false %}{{ 1 | no_such_filter }}{% endif %}a",
    "{% set a, b = [1] %}",
    "{% set schema.a = 1 %}",
    "{% for x in nothing %}{% endfor %}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(b=2) }}",
    "{% if true %}",
    "{% if true %}{% endfor %}",
    "{% endif %}",
    "{% break %}",
    "{# open",
    "{{ }}",
]


def render(source: str) -> Any:
    try:
        return _compile_jinja_template(source).render(**VARIABLES)
    except Exception as error:
        print(f"{source}: {error}")
        return None


def main() -> None:
    sources = [f"{{{{ [{line}] }}}}" for line in EXPRESSIONS] + STATEMENTS
    lines = ",\n".join(json.dumps([source, render(source)]) for source in sources)
    OUTPUT.write_text(f'{{"variables": {json.dumps(VARIABLES)},\n"cases": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()
