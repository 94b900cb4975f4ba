// Hands samples to a pool of threads for each reward, and gathers the values.
#include "coordinator/rewards/rewards.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/thread.h"
#include "coordinator/data/columns.h"
#include "coordinator/rewards/reply.h"
#include "coordinator/rewards/scorer.h"

static const struct scorer_form *const forms[] = {
    [FORM_MODEL] = NULL,          [FORM_BUILTIN] = &builtin_form,
    [FORM_PYTHON] = &python_form, [FORM_COMMAND] = &command_form,
    [FORM_URL] = &url_form,
};

struct worker {
    struct rewards *rewards;
    int reward;
    struct scorer scorer;
    pthread_t thread;
};

// The work of one reward. A call is named by its first slot.
struct queue {
    ARRAY(int64_t) calls;
    size_t next;
    const struct scorer *scorer; // any of its workers', as they are alike; NULL for a model
    pthread_cond_t changed;
};

struct slot {
    json_t *sample; // NULL until submitted
    json_t *extras; // NULL until there are some
    int64_t row;
    int64_t group_submitted; // kept in a group's first slot
};

struct rewards {
    const struct config *config;
    int count;
    int news, stop; // eventfds
    ARRAY(struct worker *) workers;

    pthread_mutex_t lock; // guards the rest
    struct queue *queues;
    size_t open_workers;
    bool stopping, failed;
    struct error failure;

    uint64_t batch; // tells a value that comes late from one of this batch
    double epoch;
    int64_t step, slot_count, group_size;
    int64_t outstanding; // slots not yet submitted, plus values not yet computed
    struct slot *slots;
    double *values; // [slot_count, count]
};

// With the lock held.
static void fail(struct rewards *rewards, const struct error *error) {
    if (!rewards->failed)
        rewards->failure = *error;
    rewards->failed = true;
    eventfd_write(rewards->news, 1);
}

static void store(struct rewards *rewards, int64_t slot, int reward, double value) {
    INVARIANT(slot >= 0 && slot < rewards->slot_count && reward >= 0 && reward < rewards->count);
    rewards->values[slot * rewards->count + reward] = isfinite(value) ? value : NAN;
}

static void store_extras(struct slot *slot, const char *reward, json_t *extras) {
    const char *key;
    json_t *extra;
    json_object_foreach(extras, key, extra) {
        double value;
        if (!reply_number(reply_unwrap(extra), &value) || !isfinite(value))
            continue;
        if (!slot->extras)
            slot->extras = json_object();
        char *name = text_format("%s/%s", reward, key);
        json_object_set_new(slot->extras, name, json_real(value));
        free(name);
    }
}

static void count_done(struct rewards *rewards, int64_t done) {
    rewards->outstanding -= done;
    if (rewards->outstanding == 0)
        eventfd_write(rewards->news, 1);
}

// With the lock held, except while the reward runs.
static void make_call(struct worker *worker, int64_t first) {
    struct rewards *rewards = worker->rewards;
    struct scorer *scorer = &worker->scorer;
    int64_t count = scorer->takes_groups ? rewards->group_size : 1, row = rewards->slots[first].row;
    uint64_t batch = rewards->batch;
    json_t *samples = json_array();
    for (int64_t i = 0; i < count; i++)
        json_array_append(samples, rewards->slots[first + i].sample);

    pthread_mutex_unlock(&rewards->lock);
    struct error error;
    double *values = NEW(double, count);
    scorer->extras = json_array();
    bool ok = forms[scorer->reward->form]->score(scorer, samples, values, &error);
    json_decref(samples);
    pthread_mutex_lock(&rewards->lock);

    if (!ok) {
        error_context(&error, "reward \"%s\", row %" PRId64, scorer->reward->name, row);
        fail(rewards, &error);
    } else if (batch == rewards->batch) {
        for (int64_t i = 0; i < count; i++) {
            store(rewards, first + i, worker->reward, values[i]);
            store_extras(&rewards->slots[first + i], scorer->reward->name,
                         json_array_get(scorer->extras, i));
        }
        count_done(rewards, count);
    }
    json_decref(scorer->extras);
    free(values);
}

static void *work(void *argument) {
    struct worker *worker = argument;
    struct rewards *rewards = worker->rewards;
    struct queue *queue = &rewards->queues[worker->reward];
    const struct scorer_form *form = forms[worker->scorer.reward->form];
    struct error error;
    bool ok = form->open(&worker->scorer, &error) ||
              error_context(&error, "reward \"%s\"", worker->scorer.reward->name);

    pthread_mutex_lock(&rewards->lock);
    if (!ok)
        fail(rewards, &error);
    queue->scorer = &worker->scorer;
    rewards->open_workers++;
    eventfd_write(rewards->news, 1);
    while (!rewards->stopping) {
        if (rewards->failed || queue->next == queue->calls.count)
            pthread_cond_wait(&queue->changed, &rewards->lock);
        else
            make_call(worker, queue->calls.items[queue->next++]);
    }
    pthread_mutex_unlock(&rewards->lock);

    form->close(&worker->scorer);
    json_decref(worker->scorer.needs);
    return NULL;
}

// Workers block every signal: those for the process are not theirs, and a closed pipe is an error.
static bool start_worker(struct rewards *rewards, int reward, struct error *error) {
    struct worker *worker = NEW(struct worker, 1);
    *worker = (struct worker){
        rewards, reward,
        .scorer = {.reward = &rewards->config->rewards.items[reward], .stop = rewards->stop}};
    int result = thread_start(&worker->thread, work, worker);
    if (result == 0) {
        ARRAY_PUSH(&rewards->workers, worker);
        return true;
    }
    free(worker);
    error_set(error, "reward \"%s\": cannot start a thread: %s", rewards_name(rewards, reward),
              strerror(result));
    return error_hint(error, "lower its concurrency");
}

static bool await_workers(struct rewards *rewards, int (*stop_signal)(void), struct error *error) {
    for (;;) {
        if (stop_signal && stop_signal())
            return error_set(error, "stopped by signal %d", stop_signal());
        pthread_mutex_lock(&rewards->lock);
        bool all_open = rewards->open_workers == rewards->workers.count;
        pthread_mutex_unlock(&rewards->lock);
        if (rewards_poll(rewards, error) == REWARDS_FAILED)
            return false;
        if (all_open)
            return true;
        poll(&(struct pollfd){rewards->news, POLLIN, 0}, 1, 50);
    }
}

struct rewards *rewards_open(const struct config *config, struct error *error) {
    return rewards_open_until(config, NULL, error);
}

struct rewards *rewards_open_until(const struct config *config, int (*stop_signal)(void),
                                   struct error *error) {
    curl_global_init(CURL_GLOBAL_DEFAULT);
    struct rewards *rewards = NEW(struct rewards, 1);
    *rewards = (struct rewards){
        .config = config,
        .count = (int)config->rewards.count,
        .news = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
        .stop = eventfd(0, EFD_CLOEXEC),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .queues = NEW(struct queue, config->rewards.count),
    };
    bool ok = (rewards->news >= 0 && rewards->stop >= 0) ||
              error_system(error, "cannot start the rewards");
    for (int i = 0; i < rewards->count; i++) {
        const struct config_reward *reward = &config->rewards.items[i];
        pthread_cond_init(&rewards->queues[i].changed, NULL);
        for (int64_t j = 0; ok && forms[reward->form] && j < reward->concurrency; j++)
            ok = start_worker(rewards, i, error);
    }
    if (ok && await_workers(rewards, stop_signal, error))
        return rewards;
    rewards_close(rewards);
    return NULL;
}

static void forget_batch(struct rewards *rewards) {
    for (int64_t i = 0; i < rewards->slot_count; i++) {
        json_decref(rewards->slots[i].sample);
        json_decref(rewards->slots[i].extras);
    }
    for (int i = 0; i < rewards->count; i++) {
        ARRAY_FREE(&rewards->queues[i].calls);
        rewards->queues[i].next = 0;
    }
    free(rewards->slots);
    free(rewards->values);
}

void rewards_close(struct rewards *rewards) {
    if (!rewards)
        return;
    pthread_mutex_lock(&rewards->lock);
    rewards->stopping = true;
    for (int i = 0; i < rewards->count; i++)
        pthread_cond_broadcast(&rewards->queues[i].changed);
    pthread_mutex_unlock(&rewards->lock);
    eventfd_write(rewards->stop, 1);
    for (size_t i = 0; i < rewards->workers.count; i++) {
        pthread_join(rewards->workers.items[i]->thread, NULL);
        free(rewards->workers.items[i]);
    }
    forget_batch(rewards);
    ARRAY_FREE(&rewards->workers);
    close(rewards->news);
    close(rewards->stop);
    free(rewards->queues);
    free(rewards);
    curl_global_cleanup();
}

int rewards_count(const struct rewards *rewards) {
    return rewards->count;
}

const char *rewards_name(const struct rewards *rewards, int reward) {
    return rewards->config->rewards.items[reward].name;
}

// verl's rows keep theirs under another name. NULL when there is neither.
static json_t *answer_of(const json_t *columns) {
    json_t *answer = json_object_get(columns, "answer");
    return answer ? answer
                  : json_object_get(json_object_get(columns, "reward_model"), "ground_truth");
}

static bool check_column(const json_t *columns, const char *name, struct error *error) {
    bool means_answer = strcmp(name, "answer") == 0 || strcmp(name, "ground_truth") == 0 ||
                        strcmp(name, "labels") == 0;
    if (json_object_get(columns, name) || (means_answer && answer_of(columns)))
        return true;
    char *needed = text_format("\"%s\"", name);
    columns_missing(columns, needed, error);
    free(needed);
    return error_hint(error, "say which column that is: \"data\": {\"columns\": {\"%s\": ...}}",
                      name);
}

bool rewards_check_row(const struct rewards *rewards, const json_t *columns, struct error *error) {
    for (int i = 0; i < rewards->count; i++) {
        const json_t *needs = rewards->queues[i].scorer ? rewards->queues[i].scorer->needs : NULL;
        for (size_t j = 0; j < json_array_size(needs); j++)
            if (!check_column(columns, json_string_value(json_array_get(needs, j)), error))
                return error_context(error, "reward \"%s\"", rewards_name(rewards, i));
    }
    return true;
}

void rewards_set_epoch(struct rewards *rewards, double epoch) {
    rewards->epoch = epoch;
}

void rewards_begin(struct rewards *rewards, int64_t step, int64_t slots, int64_t group_size) {
    INVARIANT(group_size > 0 && slots % group_size == 0);
    pthread_mutex_lock(&rewards->lock);
    forget_batch(rewards);
    rewards->batch++;
    rewards->step = step;
    rewards->slot_count = rewards->outstanding = slots;
    rewards->group_size = group_size;
    rewards->slots = NEW(struct slot, slots);
    rewards->values = NEW(double, slots * rewards->count);
    for (int64_t i = 0; i < slots * rewards->count; i++)
        rewards->values[i] = NAN;
    count_done(rewards, 0);
    pthread_mutex_unlock(&rewards->lock);
}

static json_t *string_of(struct buffer text) {
    json_t *string = json_stringn(text.bytes ? text.data : "", text.bytes);
    INVARIANT(string);
    return string;
}

static json_t *describe(const struct rewards *rewards, const struct reward_input *input) {
    json_t *ids = json_array();
    bool wants_ids = false; // they cost more than all the rest, and only Python functions get them
    for (int i = 0; i < rewards->count; i++)
        wants_ids |= rewards->config->rewards.items[i].form == FORM_PYTHON;
    for (size_t i = 0; wants_ids && i < input->completion_tokens; i++)
        json_array_append_new(ids, json_integer(input->completion_ids[i]));
    json_t *sample =
        json_pack("{sOsosososo sI sOsO? sIsIsf}", "prompt", input->prompt, "completion",
                  string_of(input->completion), "full_prompt", string_of(input->full_prompt),
                  "full_completion", string_of(input->full_completion), "completion_ids", ids,
                  "completion_tokens", (json_int_t)input->completion_tokens, "row", input->columns,
                  "answer", answer_of(input->columns), "step", (json_int_t)rewards->step, "steps",
                  (json_int_t)rewards->config->training.steps, "epoch", rewards->epoch);
    INVARIANT(sample);
    return sample;
}

void rewards_submit(struct rewards *rewards, int64_t slot, const struct reward_input *input) {
    INVARIANT(slot >= 0 && slot < rewards->slot_count && !rewards->slots[slot].sample);
    json_t *sample = describe(rewards, input);
    pthread_mutex_lock(&rewards->lock);
    rewards->slots[slot].sample = sample;
    rewards->slots[slot].row = input->row;
    int64_t group = slot - slot % rewards->group_size;
    bool group_is_whole = ++rewards->slots[group].group_submitted == rewards->group_size;
    for (int i = 0; i < rewards->count; i++) {
        struct queue *queue = &rewards->queues[i];
        if (!queue->scorer)
            continue;
        rewards->outstanding++;
        if (!queue->scorer->takes_groups || group_is_whole) {
            ARRAY_PUSH(&queue->calls, queue->scorer->takes_groups ? group : slot);
            pthread_cond_signal(&queue->changed);
        }
    }
    count_done(rewards, 1);
    pthread_mutex_unlock(&rewards->lock);
}

int rewards_descriptor(const struct rewards *rewards) {
    return rewards->news;
}

enum rewards_state rewards_poll(struct rewards *rewards, struct error *error) {
    eventfd_t ignored;
    eventfd_read(rewards->news, &ignored);
    pthread_mutex_lock(&rewards->lock);
    enum rewards_state state = rewards->failed        ? REWARDS_FAILED
                               : rewards->outstanding ? REWARDS_WAITING
                                                      : REWARDS_DONE;
    if (rewards->failed)
        *error = rewards->failure;
    pthread_mutex_unlock(&rewards->lock);
    return state;
}

void rewards_set(struct rewards *rewards, int64_t slot, int reward, double value) {
    store(rewards, slot, reward, value); // no worker writes a model's values
}

double rewards_value(const struct rewards *rewards, int64_t slot, int reward) {
    INVARIANT(slot >= 0 && slot < rewards->slot_count);
    return rewards->values[slot * rewards->count + reward];
}

double rewards_total(const struct rewards *rewards, int64_t slot) {
    double total = NAN;
    for (int i = 0; i < rewards->count; i++) {
        double value = rewards_value(rewards, slot, i);
        if (!isnan(value))
            total = (isnan(total) ? 0 : total) + rewards->config->rewards.items[i].weight * value;
    }
    return total;
}

json_t *rewards_extras(const struct rewards *rewards, int64_t slot) {
    INVARIANT(slot >= 0 && slot < rewards->slot_count);
    return json_incref(rewards->slots[slot].extras);
}

double rewards_select(const struct config *config, const char *selector, double total,
                      const double *values, const json_t *extras) {
    if (!selector)
        return total;
    const char *key;
    int reward = config_selected_reward(config, selector, &key);
    INVARIANT(reward >= 0);
    if (!key)
        return values[reward];
    const json_t *extra = json_object_get(extras, selector);
    return extra ? json_number_value(extra) : NAN;
}
