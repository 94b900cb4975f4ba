// A job on a mixture resumes to the same bytes, and only with the same parts.
#include "tests/jobs/tensors.h"
#include "tests/recovery/trial.h"

static struct job *mixed_job(const char *name, int steps) {
    scratch_file("few.jsonl", "{\"text\": \"one\"}\n{\"text\": \"two\"}\n{\"text\": \"three\"}\n");
    return job_new(
        name,
        "{'task': 'sft', 'model': 'models/llama', 'data': {'limit': 7, 'train': ["
        "{'path': 'few.jsonl', 'weight': 0.7}, {'path': 'data/texts.jsonl', 'weight': 0.3}]},"
        " 'training': {'steps': %d, 'batch_size': 4}}",
        steps);
}

Test(mixture, resumes_within_an_epoch) {
    job_run(mixed_job("whole", 8));
    job_run(mixed_job("job", 4));
    assert_refused_unharmed(job_set(mixed_job("job", 8), "data.train.1.weight=0.7"),
                            "with data.train.1.weight 0.3, and it is now 0.7");
    assert_refused_unharmed(
        job_set(mixed_job("job", 8), "data.train.0.columns={'prompt':'text','completion':'text'}"),
        "with data.train.0.columns null");
    struct job *job = job_run(mixed_job("job", 8));
    assert_said(job, "resuming");
    assert_same_weights("whole/final", "job/final");

    json_t *resolved = kept_json(json_load_file(job_path(job, "run.json"), 0, NULL));
    json_object_del(resolved, "output_dir");
    job_run(job_from_json("again", resolved));
    assert_same_weights("whole/final", "again/final");
}
