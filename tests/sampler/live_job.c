// The parts of a job's start and end that need no steps and no checkpoints.
#include "tests/sampler/live_job.h"

#include "common/base/file.h"
#include "tests/support/support.h"

void live_job_start(struct live_job *job, const char *config_path) {
    struct error error;
    assert_ok(config_load(config_path, NULL, 0, &job->jobs, &error));
    job->jobs.items[0].cluster.nodes = 1;
    assert_ok(job->setup = setup_open(&job->jobs, 0, SETUP_TO_RUN, &error));

    struct run *run = &job->run;
    *run = (struct run){.setup = job->setup,
                        .config = &job->setup->config,
                        .models = &job->setup->models,
                        .loop = event_loop_new()};
    assert_ok(folder_make(run->config->output_dir, &error));
    assert_ok(run->journal = journal_open(run->config, 0, &error));
    struct engine_options options = {.config = run->config,
                                     .job = &job->setup->job,
                                     .request = &job->setup->request,
                                     .loop = run->loop,
                                     .remotes = &job->remotes,
                                     .journal = run->journal};
    assert_ok(run->engine = engine_create(&options, &error));
    run->sampler = sampler_open(run->engine, run->models->tokenizer);
    run->trainer = trainer_open(run->engine);
    assert_ok(engine_start(run->engine, &error));
}

void live_job_stop(struct live_job *job) {
    trainer_close(job->run.trainer);
    sampler_close(job->run.sampler);
    engine_destroy(job->run.engine, true);
    event_loop_free(job->run.loop);
    journal_close(job->run.journal);
    setup_close(job->setup);
    config_jobs_free(&job->jobs);
}
