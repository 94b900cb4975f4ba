// Every mistake in a file is refused with its place, its cause and a hint.
#include "tests/config/loading.h"

#define WITH_REWARD(reward) "{'task': 'ppo', " BASE ", 'rewards': [" reward "]}"
#define PIPELINE(jobs) "{" SFT ", 'pipeline': [" jobs "]}"

Test(mistakes, syntax) {
    static const struct mistake mistakes[] = {
        {"{\n'seed': 1,\n\n}", "line 2: a trailing comma", "remove the comma"},
        {"{'a': [\n1,\n2,\r\n]}", "line 3: a trailing comma", "remove the comma"},
        {"{\n// why\n'seed': 1}", "line 2: not valid JSON: JSON has no comments", "remove"},
        {"{'seed': 1 # why\n}", "line 1: not valid JSON: JSON has no comments", "remove"},
        {"{'seed': 1,\n'seed': 2}", "line 2: not valid JSON: duplicate object key near '\"seed\"'",
         "once"},
        {"{'seed': 1\n'task': 'sft'}", "line 2: not valid JSON: a comma is missing", "add"},
        {"{'a': True}", "capital", "true"},
        {"{seed: 1}", "near 'seed'", "double quotes"},
        {"{\u201cseed\u201d: 1}", "curly quotes", "straight"},
        {"{'model': 'C:\\models'}", "invalid escape", "backslash"},
        {"{'seed': 1", "ends early", "unclosed"},
        {"", "is empty", "missing"},
        {"{'seed': NaN}", "no NaN", "null"},
        {"{'seed': Infinity}", "no Infinity", "number"},
        {"```json\n{}\n```", "Markdown fence", "backticks"},
        {"{'a': '\\u0000'}", "NUL character", "remove"},
        {"\xff\xfe{", "not UTF-8", "UTF-8"},
        {"[]", "one JSON object", "{"},
    };
    assert_mistakes(mistakes, COUNT_OF(mistakes));
    struct error error;
    assert_refused(try_load_file(scratch_file("run.json", "{'seed': 1}"), NULL, &error),
                   "single quotes");
    assert_refused(try_load_file(scratch_path("none.json"), NULL, &error),
                   "none.json: No such file");
    assert_refused(try_load(formatted("{%*s}", 1 << 20, ""), NULL, &error),
                   "larger than the limit");
}

Test(mistakes, unknown_keys) {
    static const struct mistake mistakes[] = {
        {"{'tsak': 'sft', " BASE "}", "unknown key tsak", "mean task?"},
        {"{" SFT ", 'Training': {}}", "unknown key Training", "mean training?"},
        {"{" SFT ", 'training': {'learning_rte': 1}}", "training.learning_rte",
         "mean training.learning_rate?"},
        {"{" SFT ", 'training': {'lr': 1}}", "training.lr", "mean training.learning_rate?"},
        {"{" SFT ", 'training': {'warmup': 1}}", "training.warmup", "mean training.warmup_steps?"},
        {"{" SFT ", 'learning_rate': 1}", "unknown key learning_rate",
         "mean training.learning_rate?"},
        {"{" SFT ", 'lora': {}}", "unknown key lora", "mean model.lora?"},
        {"{" GRPO ", 'training': {'temperature': 1}}", "training.temperature",
         "mean generation.temperature?"},
        {"{" GRPO ", 'generation': {'max_tokens': 1}}", "max_tokens",
         "mean generation.max_new_tokens?"},
        {"{" SFT ", 'algorithm': {'kl_coeff': 1}}", "algorithm.kl_coeff",
         "mean algorithm.kl_coef?"},
        {"{" SFT ", 'training.steps': 1}", "unknown key training.steps", "nesting"},
        {"{" SFT ", 'log': {'zzz': 1}}", "unknown key log.zzz", "samples, every"},
        {WITH_REWARD("{'builtin': 'exact'}, {'builtn': 'exact'}"), "rewards.1.builtn",
         "mean rewards.1.builtin?"},
    };
    assert_mistakes(mistakes, COUNT_OF(mistakes));
}

Test(mistakes, values) {
    static const struct mistake mistakes[] = {
        {"{" BASE "}", "task is missing", "\"sft\""},
        {"{'task': 'sft'}", "output_dir is missing", "a path"},
        {"{'task': 'gpro', " BASE "}", "task must be one of", "mean \"grpo\"?"},
        {"{" SFT ", 'device': ' cuda:0 '}", "device must be one of", "mean \"cuda\"?"},
        {"{'task': 'sft', 'output_dir': ''}", "output_dir must be a path", "cannot be empty"},
        {"{" SFT ", 'seed': 1.5}", "seed must be a whole number", "seed"},
        {"{" SFT ", 'seed': '1'}", "not \"1\"", "without the quotes"},
        {"{" SFT ", 'seed': 'auto'}", "not \"auto\"", "seed"},
        {"{" SFT ", 'sharding': {'stage': 4}}", "from 0 to 3 or \"auto\", not 4", "ZeRO"},
        {"{" SFT ", 'sharding': {'stage': -1}}", "not -1", "ZeRO"},
        {"{" SFT ", 'training': {'steps': 1e300}}", "at most 2147483647", "steps"},
        {"{" SFT ", 'training': {'eps': 0}}", "training.eps must be a number above 0", "eps"},
        {"{" SFT ", 'training': {'betas': [0.9, 1]}}", "to below 1", "betas"},
        {"{" SFT ", 'training': {'eps': 1e-60}}", "not 1e-60", "1e-60 is as good as 0:"},
        {"{" SFT ", 'training': {'betas': [0.9, 0.999999999]}}", "training.betas", "as good as 1:"},
        {"{" GRPO ", 'generation': {'temperature': 1e-40}}", "temperature", "as good as 0:"},
        {"{" SFT ", 'training': {'recompute': 1}}", "true, false or \"auto\"", "recompute"},
        {"{" SFT ", 'training': []}", "training must be an object", "{"},
        {"{" GRPO ", 'generation': {'stop': ['']}}", "generation.stop must be", "stop"},
        {"{" GRPO ", 'critic': {'lora': {'alpha': 1}}}", "critic.lora.rank is missing",
         "whole number"},
        {"{" GRPO ", 'reference': './gone'}", "reference: there is no folder /", "OWNER/NAME"},
        {"{" GRPO ", 'reference': {'lora': {'rank': 1}}}", "unknown key reference.lora",
         "model.lora"},
        {"{'task': 'sft', 'output_dir': 'o', 'data': {'train': 's3://b/f'}}",
         "data.train: s3://b/f", "download"},
        {"{'task': 'sft', 'output_dir': 'o', 'data': {'columns': {'a': 1}}}",
         "an object of strings", "columns"},
        {"{'task': 'sft', 'output_dir': 'o', 'model': {'chat_template': 'chatml'}}", "cannot read",
         ".jinja"},
    };
    assert_mistakes(mistakes, COUNT_OF(mistakes));
}

Test(mistakes, rewards) {
    static const struct mistake mistakes[] = {
        {WITH_REWARD(""), "rewards is missing", "add"},
        {WITH_REWARD("'number'"), "rewards.0 must be an object with exactly one of", "builtin"},
        {WITH_REWARD("{'builtin': 'exact', 'url': 'http://a'}"), "exactly one of", "by itself"},
        {WITH_REWARD("{'builtin': 'exact', 'kwargs': {}}"), "rewards.0.kwargs does not go with",
         "remove"},
        {WITH_REWARD("{'builtin': 'regex'}"), "rewards.0: pattern is missing", "add"},
        {WITH_REWARD("{'builtin': 'exact', 'pattern': 'a'}"), "only for the builtin regex",
         "remove"},
        {WITH_REWARD("{'builtin': 'exact', 'target': 5}"), "only for the builtin length", "remove"},
        {WITH_REWARD("{'python': 'r.py'}"), "does not name a function", "FILE.py:FUNCTION"},
        {WITH_REWARD("{'command': 'python r.py'}"), "must be a list of strings", "arguments"},
        {WITH_REWARD("{'command': []}"), "names no program", "list"},
        {WITH_REWARD("{'url': 'localhost:5000'}"), "http://", "address"},
        {WITH_REWARD("{'model': {}}"), "model.path is missing", "add"},
        {WITH_REWARD("{'builtin': 'exact', 'name': 'a'}, {'builtin': 'number', 'name': 'a'}"),
         "same name", "rename"},
    };
    assert_mistakes(mistakes, COUNT_OF(mistakes));
}

Test(mistakes, contradictions) {
    static const struct mistake mistakes[] = {
        {"{'task': 'sft', 'output_dir': 'o'}", "model is missing", "add"},
        {"{'task': 'sft', 'output_dir': 'o', 'model': 'a'}", "data.train is missing", "add"},
        {"{" SFT ", 'training': {'steps': 1, 'epochs': 1}}", "both set", "keep one"},
        {"{" GRPO ", 'generation': {'samples_per_prompt': 1}}", "samples_per_prompt is 1",
         "at least 2"},
        {"{" GRPO ", 'generation': {'temperature': 0}}", "all alike", "eval.generation"},
        {"{" GRPO ", 'training': {'batch_size': 2, 'minibatches': 3}}", "minibatches is 3",
         "fewer"},
        {"{" GRPO ", 'algorithm': {'dual_clip': 0.5}}", "dual_clip", "3"},
        {"{" GRPO ", 'algorithm': {'loss': 'ipo'}}", "one of DPO's", "cispo"},
        {"{'task': 'dpo', " BASE ", 'algorithm': {'loss': 'cispo'}}", "one of RL's", "ipo"},
        {"{'task': 'dpo', " BASE ", 'algorithm': {'loss': 'ipo', 'label_smoothing': 0.1}}",
         "only for", "remove"},
        {"{" GRPO ", 'algorithm': {'loss': 'cispo', 'dual_clip': 3}}", "not go with", "clip_high"},
        {"{" GRPO ", 'algorithm': {'loss': 'dppo', 'ratio': 'sequence'}}", "not go with", "token"},
        {"{" GRPO ", 'algorithm': {'kl_target': 6}}", "kl_coef of 0", "starting value"},
        {"{" GRPO ", 'algorithm': {'pretrain_coef': 1}}", "without data.pretrain", "add"},
        {"{" GRPO ", 'algorithm': {'overlong_tokens': 9}, 'generation': {'max_new_tokens': 8}}",
         "overlong", "lower"},
        {"{" GRPO ", 'eval': {'pass_at': [4], 'generation': {'samples_per_prompt': 2}}}", "pass_at",
         "k samples"},
        {"{" GRPO ", 'reference': {'adapter': 'a/b'}}", "reference.path is missing", "add"},
    };
    assert_mistakes(mistakes, COUNT_OF(mistakes));
    cr_assert_null(
        load("{'task': 'score', 'output_dir': 'o', 'data': {'train': 'a'}, " RULE "}", NULL)
            ->model.path);
}

Test(mistakes, pipelines) {
    static const struct mistake mistakes[] = {
        {PIPELINE(""), "a list of 1 to 64 jobs", "name"},
        {PIPELINE("{}"), "pipeline.0: a job needs a name", "folder"},
        {PIPELINE("{'name': '../a'}"), "a job needs a name", "folder"},
        {PIPELINE("{'name': 'a'}, {'name': 'a'}"), "pipeline.1: an earlier job is also", "rename"},
        {PIPELINE("{'name': 'a', 'output_dir': 'b'}"), "its own output_dir", "top"},
        {PIPELINE("{'name': 'a', 'model': '@b'}, {'name': 'b'}"),
         "job \"a\": model: \"@b\" names no earlier", "@NAME"},
        {PIPELINE("{'name': 'a', 'task': 'generate'}, {'name': 'b', 'model': '@a'}"),
         "writes no model", "samples"},
        {PIPELINE("{'name': 'a'}, {'name': 'b', 'sead': 1}"), "job \"b\": unknown key sead",
         "seed"},
    };
    assert_mistakes(mistakes, COUNT_OF(mistakes));
}

Test(mistakes, settings) {
    struct error error;
    assert_refused(try_load("{" SFT "}", SETTINGS("seed"), &error),
                   "--set seed: expected KEY.PATH=VALUE");
    assert_refused(try_load("{" SFT "}", SETTINGS("seed=x"), &error), "seed (from --set) must be");
    assert_refused(try_load("{" SFT "}", SETTINGS("log.evry=1"), &error),
                   "unknown key log.evry (from --set)");
    assert_refused(try_load("{" SFT "}", SETTINGS("task.a=1"), &error),
                   "task is \"sft\", which has no keys");
    assert_refused(try_load("{" GRPO "}", SETTINGS("rewards.2.weight=1"), &error), "no item \"2\"");
    assert_refused(try_load("{" SFT "}", SETTINGS("data.system=\xff"), &error), "not UTF-8");
}

Test(mistakes, selectors) {
    static const struct mistake mistakes[] = {
        {"{" GRPO ", 'eval': {'pass_at': [1], 'pass_by': 'numbers'}}",
         "eval.pass_by is \"numbers\", which names no reward", "the job's rewards: number"},
        {"{" GRPO ", 'algorithm': {'filter_by': 'acc'}}", "algorithm.filter_by is \"acc\"",
         "REWARD/KEY"},
        {"{" GRPO ", 'algorithm': {'filter_by': 'number/acc'}}",
         "a builtin reward gives nothing beside its value", "write \"number\""},
        {"{" GRPO ", 'reference': {'path': 'a/b', 'score_at': 'last_token'}}",
         "unknown key reference.score_at", ""},
    };
    assert_mistakes(mistakes, COUNT_OF(mistakes));
}
