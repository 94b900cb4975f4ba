// The same rows give the same tokens in every format, and a faulty file names its fault.
#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <unistd.h>
#include <zlib.h>

#include "coordinator/data/source.h"
#include "tests/data/trial.h"

static const char expected[] = "Say \"a, b\"\nnow:[ café<|end|>]\n2+2=[4<|end|>]";

#define FIRST "{'prompt': 'Say \\'a, b\\'\\nnow:', 'completion': ' caf\\u00e9'}"
#define SECOND "{'prompt': '2+2=', 'completion': '4'}"
#define CELL "'Say ''a, b''\nnow:'"
#define MARK "\xef\xbb\xbf"

static const struct {
    const char *file, *rows;
} spellings[] = {
    {"plain.jsonl", FIRST "\n" SECOND "\n"},
    {"windows.jsonl", MARK FIRST "\r\n\r\n" SECOND},
    {"joined.jsonl", MARK FIRST "\n" MARK SECOND "\n"},
    {"pandas.jsonl", FIRST "\n{'Prompt': '2+2=', 'completion': 4, 'x': NaN, 'y': -Infinity}"},
    {"array.json", "[\n  " FIRST ",\n  " SECOND "\n]\n"},
    {"plain.csv", "prompt,completion\n" CELL ", café\n2+2=,4\n"},
    {"EXCEL.CSV", MARK "Sums;;\r\n;;\r\nPrompt;Completion;\r\n'Say ''a, b''\r\nnow:'; café;\r\n"
                       ";;\r\n2+2=;4;\r\n"},
    {"typed.csv", "prompt, completion\n" CELL ",  café\n2+2=, '4'\n"},
    {"spaces.csv", " prompt , completion \n" CELL ", café\n2+2=,4\n"},
    {"plain.tsv", "completion\tprompt\n café\t" CELL "\ncompletion\tprompt\n4\t2+2="},
};

static const char *write_gzipped(const char *file, const char *text) {
    gzFile out = gzopen(scratch_path(file), "wb");
    cr_assert(gzputs(out, text) > 0 && gzclose(out) == Z_OK);
    return file;
}

Test(format, every_spelling_gives_the_same_tokens) {
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        assert_shows(expected, "sft", spellings[i].rows, .file = spellings[i].file);
        const char *zipped =
            write_gzipped(formatted("%s.gz", spellings[i].file), requoted(spellings[i].rows));
        assert_shows(expected, "sft", .file = zipped);
    }
}

Test(format, text_files_have_a_row_on_each_line) {
    assert_shows("[one<|end|>]\n[ two<|end|>]", "sft", MARK "one\r\n \r\n two", .file = "a.txt");
    assert_shows("one\ntwo", "generate", "one\ntwo\n", .file = "a.txt");
}

Test(format, tables_hold_lists_as_json) {
    assert_shows("<user>\nHi<|end|>\n<assistant>\n", "generate",
                 "prompt\n'[{''role'': ''user'', ''content'': ''Hi''}]'\n",
                 .tokenizer = WITH_TEMPLATE, .file = "a.csv");
    assert_shows("[1, 2], then", "generate", "prompt\n[1, 2], then\n", .file = "a.csv");
    scratch_file("b.csv", "prompt\n\"[{'role': 'user', 'content': 'Hi'}]\"\n");
    assert_trial_refused("line 2: \"prompt\" holds messages in Python's", "generate",
                         .file = "b.csv");
}

Test(format, globs_are_read_in_order_of_name) {
    scratch_file("part-2.txt", "c\n");
    scratch_file("part-1.txt", "a\nb\n");
    assert_shows("a\nb\nc", "generate", .file = "part-*.txt");
    assert_shows("d", "generate", "d", .file = "odd[1].txt");
    assert_trial_refused("data.train: no file matches", "generate", .file = "none-*.txt");
    assert_trial_refused("is a folder", "generate", .file = ".");
}

Test(format, globs_reach_every_depth_below_a_folder_of_any_name) {
    scratch_file("exp [v2] {a,b}/data/a.txt", "a");
    scratch_file("exp [v2] {a,b}/data/x/b.txt", "b");
    scratch_file("exp [v2] {a,b}/data/x/y/c.txt", "c");
    scratch_file("exp [v2] {a,b}/data/.ipynb_checkpoints/a.txt", "old");
    cr_assert_eq(symlink("..", scratch_path("exp [v2] {a,b}/data/x/up")), 0);
    assert_shows("a\nb\nc", "generate", .file = "exp [v2] {a,b}/data/**/*.txt");
    assert_shows("a\nb\nc", "generate", .file = "exp [v2] {a,b}/data/**");
    assert_shows("c\na", "generate", .file = "exp [v2] {a,b}/data/{x/{y,z}/c,a}.txt");
}

Test(format, a_tsv_is_read_with_or_without_quoting, .init = cr_redirect_stderr) {
    static const struct {
        const char *rows, *prompts;
    } tables[] = {
        {"prompt\tn\n'a\t1\nb\t2\nc'\t3\n", "\"a\nb\nc\""},
        {"prompt\tn\nz\t0\n'a\t1\nb\t2\n", "z\n\"a\nb"},
        {"n\tprompt\n1\t'a' b\n2\t'c'\n", "\"a\" b\n\"c\""},
        {"prompt\n'a' b\nc\n", "\"a\" b\nc"},
        // As Python's csv writes them.
        {"prompt\tn\n'a\nb'\t1\n'''c'''\t2\n", "a\nb\n\"c\""},
        {"n\tprompt\n1\t'if a:\n\tb'\n", "if a:\n\tb"},
        {"'prompt'\t'n'\n'a\tb\nc'\t'1'\n", "a\tb\nc"},
    };
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        assert_shows(tables[i].prompts, "generate", tables[i].rows, .file = "a.tsv");
    char said[1024] = "";
    fclose(stderr);
    cr_assert(fgets(said, sizeof said, cr_get_redirected_stderr()));
    cr_assert(strstr(said, "a.tsv, line 2: no cell is taken as quoted"), "%s", said);
}

Test(format, faults_name_their_line) {
    static const struct {
        const char *file, *rows, *message;
    } faults[] = {
        {"a.jsonl", "", "has no rows"},
        {"a.jsonl", SECOND "\n\n{'prompt': 'a}\n" SECOND, "line 3: not valid JSON: a string is"},
        {"a.jsonl", SECOND "\n{'prompt': 'a'\n" SECOND, "line 2: not valid JSON: the row is"},
        {"a.jsonl", SECOND "\n{'prompt' 'a'}", "line 2: not valid JSON at character"},
        {"a.jsonl", "{'text': 'a', 'text': 'b'}", "duplicate object key"},
        {"a.jsonl", SECOND "\nhello", "line 2: expected a row"},
        {"a.jsonl", "{'text': 'caf\xe9'}", "line 1: the text is not UTF-8"},
        {"a.jsonl", "\xff\xfe{", "UTF-16"},
        {"a.json", "[" SECOND ",", "the array is never closed"},
        {"a.json", "[" SECOND "]\n[]", "line 2: more follows the array"},
        {"a.txt", "a\ncaf\xe9\n", "line 2: the text is not UTF-8"},
        {"a.txt", "version https://git-lfs.github.com/spec/v1\nsize 1\n", "a Git LFS pointer"},
        {"a.csv", "q,a\n1,2\n", "the first line is: q,a"},
        {"a.csv", "text,text\n1,2\n", "line 1: two columns are named \"text\""},
        {"a.csv", "text,n\n'a\nb',1\nc,d,2\n", "line 4: the header has 2 cells, and this row 3"},
        {"a.csv", "text,n\na\nb,1\n", "line 2: the header has 2 cells, and this row 1"},
        {"a.csv", "text,n\n'a,1\nb,2\n", "line 2: a quote is never closed"},
        {"a.csv", "text,n\n'a' b,1\n", "line 2: text follows the closing quote"},
    };
    for (size_t i = 0; i < COUNT_OF(faults); i++)
        assert_trial_refused(faults[i].message, "sft", faults[i].rows, .file = faults[i].file);
}

Test(format, a_gzip_file_cut_short_is_refused) {
    write_gzipped("a.txt.gz", "one\ntwo\nthree\nfour\nfive\n");
    cr_assert(truncate(scratch_path("a.txt.gz"), 25) == 0);
    assert_trial_refused("unexpected end of file", "sft", .file = "a.txt.gz");
}

Test(format, limits_on_nesting_and_size_hold) {
    char open[ROW_MAX_DEPTH + 1] = "", close[ROW_MAX_DEPTH + 1] = "";
    memset(open, '[', ROW_MAX_DEPTH);
    memset(close, ']', ROW_MAX_DEPTH);
    assert_shows("a", "generate", formatted("{'prompt': 'a', 'x': %s%s}", open + 1, close + 1));
    assert_trial_refused("nests deeper than the limit of 64", "generate",
                         formatted("{'prompt': 'a', 'x': %s%s}", open, close));
    write_gzipped("a.jsonl.gz", formatted("{\"text\": \"%*s\"}", ROW_MAX_BYTES, ""));
    assert_trial_refused("line 1: the row is larger than the limit", "sft", .file = "a.jsonl.gz");
}

Test(format, parquet_without_its_library_says_so) {
    setenv("BATON_DUCKDB", scratch_path("missing.so"), 1);
    assert_trial_refused("needs DuckDB's library", "sft", "PAR1", .file = "a.parquet");
}

Test(format, parquet_as_verl_writes_it) {
    if (!getenv("BATON_DUCKDB") && !HAS_ARROW)
        cr_skip_test("the build has no Arrow, and BATON_DUCKDB is not set");
    struct error error;
    const struct job *job;
    struct trial trial = {"generate", .tokenizer = WITH_TEMPLATE,
                          .file = source_path("tests/fixtures/data/verl.parquet")};
    assert_ok(job = trial_open(trial, &error));
    cr_assert_eq(dataset_counts(job->data.train)->kept, 3000);
    struct example_text text;
    assert_ok(dataset_text(job->data.train, 2999, &text, &error));
    json_t *last = json_loads(
        requoted("{'data_source': 'sums', 'prompt': [{'role': 'user', 'content': '9 + 9 ≟'}],"
                 " 'reward_model': {'style': 'rule', 'ground_truth': '18'},"
                 " 'extra_info': {'last': true, 'difficulty': null}}"),
        0, NULL);
    cr_assert(json_equal(text.columns, last));
    json_decref(last);
    example_text_free(&text);
    assert_trial_refused("not readable as Parquet", "sft", "not Parquet at all",
                         .file = "it[s] a.parquet");
}
