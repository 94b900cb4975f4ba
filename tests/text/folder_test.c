// Opening folders as people have them, and refusing what is broken or unsupported.
#include "tests/text/fixtures.h"
#include "tests/text/render.h"

#define MODEL "\"model\": {\"vocab\": {\"a\": 0, \"b\": 1, \"ab\": 2}, \"merges\": [\"a b\"]}"
#define SPLIT(regex)                                                                             \
    MODEL ", \"pre_tokenizer\": {\"type\": \"Split\", \"behavior\": \"Isolated\", \"pattern\": " \
          "{\"Regex\": \"" regex "\"}}"
#define VOCABULARY \
    "{\"a\": 0, \"b\": 1, \"</s>\": 2, \"ab\": 3, \"<pad>\": 4, \"<|endoftext|>\": 5}"

Test(folder, refuses_by_name) {
    static const char *const cases[][2] = {
        {"\"model\": {\"type\": \"Unigram\"}",
         "tokenizer.json: the model Unigram is not supported"},
        {"", "the vocabulary must be an object"},
        {"\"model\": {\"vocab\": {\"a\": -1}}", "the id of the token \"a\""},
        {"\"model\": {\"vocab\": {\"a\": 9223372036854775807}}", "the id of the token \"a\""},
        {"\"model\": {\"vocab\": {\"a\": 0, \"b\": 0}}", "both have the id 0"},
        {"\"model\": {\"vocab\": {\"a\": 0}, \"merges\": [\"a a\"]}",
         "merge 1, of \"a\" and \"a\""},
        {"\"model\": {\"vocab\": {\"a\": 0}, \"merges\": [[\"a\"]]}", "merge 1 is not a pair"},
        {"\"model\": {\"vocab\": {\"a\": 0}, \"merges\": [], \"dropout\": 0.1}", "model.dropout"},
        {MODEL ", \"normalizer\": {\"type\": \"NFKC\"}", "the normalizer NFKC is not supported"},
        {MODEL ", \"pre_tokenizer\": {\"type\": \"Whitespace\"}", "pre_tokenizer Whitespace"},
        {MODEL ", \"post_processor\": {\"type\": \"BertProcessing\"}", "BertProcessing"},
        {MODEL ", \"decoder\": {\"type\": \"WordPiece\"}", "the decoder WordPiece"},
        {MODEL ", \"added_tokens\": [{\"id\": 3}]", "has no \"content\""},
        {MODEL ", \"added_tokens\": [{\"id\": 3, \"content\": \"c\", \"single_word\": true}]",
         "single_word"},
        {SPLIT("\\\\w+"), "\\w in the pattern"},
        {SPLIT("[a&&b]"), "&& in the pattern"},
        {SPLIT("(a"), "is not valid"},
        {MODEL ",", "tokenizer.json, line 1: not valid JSON"},
    };
    struct error error;
    assert_refused(tokenizer_open(scratch_path("none"), NULL, &error), "no such folder");
    assert_refused(tokenizer_open(scratch_path(""), NULL, &error), "there is no tokenizer.json");
    for (size_t index = 0; index < COUNT_OF(cases); index++) {
        scratch_file("tokenizer.json", formatted("{%s}", cases[index][0]));
        assert_refused(tokenizer_open(scratch_path(""), NULL, &error), cases[index][1]);
    }
}

static struct tokenizer *open_two_files(const char *merges, const char *config,
                                        const char *settings) {
    scratch_file("vocab.json", VOCABULARY);
    scratch_file("merges.txt", merges);
    scratch_file("config.json", config);
    scratch_file("tokenizer_config.json", settings);
    return must_open(scratch_path(""), NULL);
}

Test(folder, tells_the_family_of_two_files) {
    static const struct {
        const char *config, *settings;
        size_t tokens;
        int32_t end;
    } cases[] = {
        {"{\"model_type\": \"opt\"}", "{}", 2, 2},
        {"{\"model_type\": \"opt\"}", "{\"add_bos_token\": false}", 1, 2},
        {"{\"model_type\": \"gpt2\"}", "{}", 1, 5},
        {"{\"model_type\": \"qwen3\"}", "{}", 1, 5},
        {"{}", "{\"tokenizer_class\": \"GPT2TokenizerFast\"}", 1, 5},
        {"{}", "{}", 2, 2},
    };
    struct error error;
    struct encoding encoding = {0};
    for (size_t index = 0; index < COUNT_OF(cases); index++) {
        struct tokenizer *tokenizer =
            open_two_files("a b\n", cases[index].config, cases[index].settings);
        assert_ok(tokenizer_encode(tokenizer, "ab", 2, ENCODE_ADD_SPECIAL, &encoding, &error));
        cr_expect_eq(encoding.ids.count, cases[index].tokens, "case %zu", index);
        cr_expect_eq(tokenizer_end_token(tokenizer), cases[index].end, "case %zu", index);
        tokenizer_close(tokenizer);
    }
    encoding_free(&encoding);
    scratch_file("tokenizer_config.json", "{\"tokenizer_class\": \"CLIPTokenizer\"}");
    assert_refused(tokenizer_open(scratch_path(""), NULL, &error),
                   "CLIPTokenizer is not supported");
}

Test(folder, reads_files_saved_on_windows) {
    struct tokenizer *clean = open_two_files("a b\n", "{}", "{}");
    struct tokenizer *saved =
        open_two_files("\xef\xbb\xbf#version: 0.2\r\na b\r\n\r\n", "{}", "\xef\xbb\xbf{}\r\n");
    struct tokenizer *other = open_two_files("", "{}", "{}");
    cr_expect_eq(tokenizer_digest(saved), tokenizer_digest(clean));
    cr_expect_neq(tokenizer_digest(other), tokenizer_digest(clean));
    tokenizer_close(clean);
    tokenizer_close(saved);
    tokenizer_close(other);
}

static void expect_template(const char *override, const char *expected) {
    struct error error;
    struct tokenizer *tokenizer =
        must_open(scratch_path(""), &(struct tokenizer_overrides){.chat_template = override});
    json_t *messages = json_pack("[{ss}]", "role", "user");
    struct buffer text = {0};
    assert_ok(chat_render(tokenizer, messages, CHAT_COMPLETE, &text, &error));
    cr_expect_str_eq(text.data, expected);
    buffer_free(&text);
    json_decref(messages);
    tokenizer_close(tokenizer);
}

Test(folder, finds_the_template_in_order_of_precedence) {
    scratch_file("tokenizer.json", "{" MODEL "}");
    scratch_file("tokenizer_config.json", "{\"chat_template\": \"string\"}");
    expect_template(NULL, "string");
    scratch_file("tokenizer_config.json",
                 "{\"chat_template\": [{\"name\": \"rag\", \"template\": \"other\"}, "
                 "{\"name\": \"default\", \"template\": \"named\"}]}");
    expect_template(NULL, "named");
    scratch_file("chat_template.jinja", "\xef\xbb\xbfone\r\nfile\r\n");
    expect_template(NULL, "one\nfile");
    expect_template("{{ 'source' }}", "source");
}

Test(folder, saves_the_overrides) {
    struct error error;
    json_t *kwargs = json_pack("{sb s[sn]}", "thinks", false, "tools", "it's\n");
    struct tokenizer_overrides overrides = {
        "<|im_end|>", "  {% if 1 %}{{ [eos_token, thinks, tools] }}{% endif %}", kwargs};
    struct tokenizer *plain = must_open(fixture_folder("qwen2"), NULL);
    struct tokenizer *tokenizer = must_open(fixture_folder("qwen2"), &overrides);
    cr_expect_eq(tokenizer_digest(tokenizer), tokenizer_digest(plain));
    cr_expect_neq(chat_digest(tokenizer), chat_digest(plain));
    assert_ok(tokenizer_save(tokenizer, scratch_path(""), &error));
    expect_template(NULL, "['<|im_end|>', False, [\"it's\\n\", None]]");
    for (int again = 0; again < 2; again++) {
        struct tokenizer_overrides same = {.chat_template_kwargs = again ? kwargs : NULL};
        struct tokenizer *saved = must_open(scratch_path(""), &same);
        cr_expect_eq(tokenizer_end_token(saved), tokenizer_find(plain, "<|im_end|>"));
        cr_expect_eq(chat_digest(saved), chat_digest(tokenizer));
        tokenizer_close(saved);
    }
    overrides.eos_token = "<|im_edn|>";
    assert_refused(tokenizer_open(fixture_folder("qwen2"), &overrides, &error),
                   "\"<|im_edn|>\" is not a token");
    tokenizer_close(tokenizer);
    tokenizer_close(plain);
    json_decref(kwargs);
}
