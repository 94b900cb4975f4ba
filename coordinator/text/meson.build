text_needs = [base, pcre2, utf8proc, xxhash]
text = declare_dependency(
  link_with: static_library('text',
    'added.c', 'bpe.c', 'chat.c', 'conversation.c', 'decode.c', 'dialect.c', 'encode.c', 'family.c',
    'folder.c', 'marks.c', 'message.c', 'omissions.c', 'pattern.c', 'piece.c', 'pipeline.c',
    'probe.c', 'response.c', 'response_calls.c', 'response_format.c', 'response_known.c', 'save.c',
    'templates.c', 'thought.c', 'tokenizer.c', 'turns.c', 'utf8.c', 'vocabulary.c',
    'jinja/builtins.c', 'jinja/collections.c', 'jinja/format.c', 'jinja/lexer.c',
    'jinja/operators.c', 'jinja/parser.c', 'jinja/render.c', 'jinja/strings.c', 'jinja/value.c',
    dependencies: text_needs),
  dependencies: text_needs,
)
