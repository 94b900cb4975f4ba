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
#include "coordinator/rewards/inputs.h"
#include "coordinator/rewards/process.h"
#include "coordinator/rewards/reply.h"
#include "coordinator/rewards/scorer.h"
#include "coordinator/rewards/selectors.h"

const struct scorer_form model_form = {0};        // the engine runs it, and calls rewards_set
static const struct scorer_form agent_form = {0}; // it comes with the sample

#define FORM_ADDRESS(constant, key, concurrency, extras) &key##_form,
static const struct scorer_form *const forms[] = {REWARD_FORMS(FORM_ADDRESS)[FORM_AGENT] =
                                                      &agent_form};

// A call that a worker has taken, and where its values belong.
struct taken_call {
    struct call call;
    uint64_t batch;
    int64_t first_slot, row;
};

struct worker {
    struct rewards *rewards;
    int reward;
    struct scorer scorer;
    struct call *calls; // each is a taken_call; oldest first
    int call_count;
    pthread_t thread;
};

// The work of one reward.
struct queue {
    ARRAY(int64_t) calls; // by their first slots
    size_t next;
    const struct scorer *scorer; // any of its workers', as they are alike; NULL for a model
    pthread_cond_t changed;      // for idle workers
    bool is_given;               // its values come with the samples
    int waiting;                 // for busy ones: an eventfd, readable while there is a next call
};

struct slot {
    json_t *sample; // NULL until submitted, and for good if it is skipped
    json_t *extras; // NULL until there are some
    bool is_skipped;
    int64_t row;
    int64_t group_submitted; // kept in a group's first slot; it counts those skipped
};

struct rewards {
    const struct config *config;
    int count;
    int news, stop; // eventfds
    ARRAY(struct worker *) workers;
    struct reward_context context; // only for the thread that submits

    pthread_mutex_t lock; // guards the rest
    struct queue *queues;
    json_t *keys; // as selectors_check takes them
    size_t open_workers;
    bool stopping, failed;
    struct error failure;

    uint64_t batch; // tells a value that comes late from one of this batch
    int64_t calls_made;
    int64_t slot_count, group_size;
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

static void store_extras(struct rewards *rewards, int64_t index, int reward, json_t *extras) {
    struct slot *slot = &rewards->slots[index];
    const char *name = rewards_name(rewards, reward);
    if (!json_object_get(rewards->keys, name) && !isnan(rewards_value(rewards, index, reward)))
        json_object_set_new(rewards->keys, name, json_object());
    json_t *keys = json_object_get(rewards->keys, name);
    const char *key;
    json_t *extra;
    json_object_foreach(extras, key, extra) {
        double value;
        if (!reply_number(reply_unwrap(extra), &value))
            continue;
        json_object_set_new(keys, key, json_true());
        if (!isfinite(value))
            continue;
        if (!slot->extras)
            slot->extras = json_object();
        char *selector = text_format("%s/%s", name, key);
        json_object_set_new(slot->extras, selector, json_real(value));
        free(selector);
    }
}

static void count_done(struct rewards *rewards, int64_t done) {
    rewards->outstanding -= done;
    if (rewards->outstanding > 0)
        return;
    struct error error;
    if (!selectors_check(rewards->config, rewards->keys, &error))
        fail(rewards, &error);
    eventfd_write(rewards->news, 1);
}

static void empty_queue(struct queue *queue) {
    eventfd_t ignored;
    eventfd_read(queue->waiting, &ignored);
    queue->next = queue->calls.count = 0;
}

// Moves the queue's next call to the end of the worker's.
static void take_call(struct worker *worker) {
    struct rewards *rewards = worker->rewards;
    struct queue *queue = &rewards->queues[worker->reward];
    int64_t first = queue->calls.items[queue->next++];
    if (queue->next == queue->calls.count)
        empty_queue(queue);
    int64_t count = worker->scorer.takes_groups ? rewards->group_size : 1;
    struct taken_call *taken = NEW(struct taken_call, 1);
    *taken = (struct taken_call){
        {.id = rewards->calls_made++, json_array(), NEW(double, count), json_array()},
        rewards->batch,
        first,
        rewards->slots[first].row};
    for (const struct slot *slot = rewards->slots + first; slot < rewards->slots + first + count;
         slot++)
        if (slot->sample)
            json_array_append(taken->call.samples, slot->sample);
    struct call **end = &worker->calls;
    while (*end)
        end = &(*end)->next;
    *end = &taken->call;
    worker->call_count++;
}

static void store_call(struct rewards *rewards, int reward, const struct taken_call *taken) {
    int64_t count = (int64_t)json_array_size(taken->call.samples);
    for (int64_t i = 0, slot = taken->first_slot; i < count; i++, slot++) {
        while (!rewards->slots[slot].sample)
            slot++;
        store(rewards, slot, reward, taken->call.values[i]);
        store_extras(rewards, slot, reward, json_array_get(taken->call.extras, i));
    }
    count_done(rewards, count);
}

// Frees the call that `link` points to, and closes the gap.
static void drop_call(struct worker *worker, struct call **link) {
    struct call *call = *link;
    *link = call->next;
    worker->call_count--;
    json_decref(call->samples);
    json_decref(call->extras);
    free(call->values);
    free(call);
}

// With the lock held, except while the reward runs.
static void advance_calls(struct worker *worker) {
    struct rewards *rewards = worker->rewards;
    struct scorer *scorer = &worker->scorer;
    bool has_room = worker->call_count < scorer->capacity;
    scorer->more = has_room ? rewards->queues[worker->reward].waiting : -1;
    scorer->failed = worker->calls;

    pthread_mutex_unlock(&rewards->lock);
    struct error error;
    bool ok = forms[scorer->reward->form]->score(scorer, worker->calls, &error);
    pthread_mutex_lock(&rewards->lock);

    if (!ok) {
        error_context(&error, "reward \"%s\", row %" PRId64, scorer->reward->name,
                      ((const struct taken_call *)scorer->failed)->row);
        fail(rewards, &error);
        return;
    }
    for (struct call **link = &worker->calls; *link;) {
        const struct taken_call *taken = (const struct taken_call *)*link;
        if (taken->call.pending) {
            link = &(*link)->next;
            continue;
        }
        if (taken->batch == rewards->batch)
            store_call(rewards, worker->reward, taken);
        drop_call(worker, link);
    }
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
        // One call at a time, so that a reward's workers share what waits.
        if (queue->next < queue->calls.count && worker->call_count < worker->scorer.capacity)
            take_call(worker);
        if (worker->calls && !rewards->failed)
            advance_calls(worker);
        else
            pthread_cond_wait(&queue->changed, &rewards->lock);
    }
    while (worker->calls)
        drop_call(worker, &worker->calls);
    pthread_mutex_unlock(&rewards->lock);

    form->close(&worker->scorer);
    json_decref(worker->scorer.needs);
    return NULL;
}

// Workers block every signal: those for the process are not theirs, and a closed pipe is an error.
static bool start_worker(struct rewards *rewards, int reward, struct error *error) {
    struct worker *worker = NEW(struct worker, 1);
    *worker = (struct worker){rewards, reward,
                              .scorer = {.reward = &rewards->config->rewards.items[reward],
                                         .stop = rewards->stop,
                                         .has_environments = rewards->config->environment.python,
                                         .capacity = 1}};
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

static void raise_file_limit(const struct config *config) {
    int64_t needed = 0;
    for (size_t i = 0; i < config->rewards.count; i++) {
        const struct config_reward *reward = &config->rewards.items[i];
        needed += forms[reward->form]->open_files * reward->concurrency;
    }
    process_raise_file_limit(needed);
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

struct rewards *rewards_open(const struct config *config, int (*stop_signal)(void),
                             struct error *error) {
    curl_global_init(CURL_GLOBAL_DEFAULT);
    raise_file_limit(config);
    struct rewards *rewards = NEW(struct rewards, 1);
    *rewards = (struct rewards){
        .config = config,
        .count = (int)config->rewards.count,
        .news = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
        .stop = eventfd(0, EFD_CLOEXEC),
        .context = reward_context_new(config),
        .keys = json_object(),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .queues = NEW(struct queue, config->rewards.count),
    };
    bool ok = (rewards->news >= 0 && rewards->stop >= 0) ||
              error_system(error, "cannot start the rewards");
    for (int i = 0; i < rewards->count; i++) {
        struct queue *queue = &rewards->queues[i];
        pthread_cond_init(&queue->changed, NULL);
        queue->waiting = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        ok = ok && (queue->waiting >= 0 || error_system(error, "cannot start the rewards"));
    }
    for (int i = 0; i < rewards->count; i++) {
        const struct config_reward *reward = &config->rewards.items[i];
        for (int64_t j = 0; ok && forms[reward->form]->open && j < reward->concurrency; j++)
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
    for (int i = 0; i < rewards->count; i++)
        empty_queue(&rewards->queues[i]);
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
    for (int i = 0; i < rewards->count; i++) {
        ARRAY_FREE(&rewards->queues[i].calls);
        close(rewards->queues[i].waiting);
    }
    json_decref(rewards->keys);
    reward_context_free(&rewards->context);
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

bool rewards_check_row(struct rewards *rewards, const json_t *columns, struct error *error) {
    reward_context_add_columns(&rewards->context, columns);
    for (int i = 0; i < rewards->count; i++) {
        const json_t *needs = rewards->queues[i].scorer ? rewards->queues[i].scorer->needs : NULL;
        for (size_t j = 0; j < json_array_size(needs); j++)
            if (!reward_check_column(columns, json_string_value(json_array_get(needs, j)), error))
                return error_context(error, "reward \"%s\"", rewards_name(rewards, i));
    }
    return true;
}

void rewards_set_epoch(struct rewards *rewards, double epoch) {
    rewards->context.epoch = epoch;
}

void rewards_begin(struct rewards *rewards, int64_t step, int64_t slots, int64_t group_size) {
    INVARIANT(group_size > 0 && slots % group_size == 0);
    pthread_mutex_lock(&rewards->lock);
    forget_batch(rewards);
    rewards->batch++;
    rewards->context.step = step;
    rewards->slot_count = rewards->outstanding = slots;
    rewards->group_size = group_size;
    rewards->slots = NEW(struct slot, slots);
    rewards->values = NEW(double, slots * rewards->count);
    for (int64_t i = 0; i < slots * rewards->count; i++)
        rewards->values[i] = NAN;
    count_done(rewards, 0);
    pthread_mutex_unlock(&rewards->lock);
}

json_t *rewards_describe(const struct rewards *rewards, const struct config *config,
                         const struct reward_input *input) {
    if (rewards)
        return reward_describe(&rewards->context, input);
    struct reward_context context = reward_context_new(config);
    json_t *sample = reward_describe(&context, input);
    reward_context_free(&context);
    return sample;
}

// This and the next three, with the lock held.
static void queue_call(struct queue *queue, int64_t first_slot) {
    ARRAY_PUSH(&queue->calls, first_slot);
    pthread_cond_signal(&queue->changed);
    eventfd_write(queue->waiting, 1);
}

static void store_score(struct rewards *rewards, int64_t slot, int reward, const json_t *score) {
    double value;
    if (reply_number(json_object_get(score, "value"), &value))
        store(rewards, slot, reward, value);
    store_extras(rewards, slot, reward, json_object_get(score, "extras"));
    rewards->queues[reward].is_given = true;
}

static bool has_sample(const struct rewards *rewards, int64_t group) {
    for (int64_t slot = group; slot < group + rewards->group_size; slot++)
        if (rewards->slots[slot].sample)
            return true;
    return false;
}

// The last slot of a group starts the rewards that take groups.
static void count_submitted(struct rewards *rewards, int64_t slot) {
    int64_t group = slot - slot % rewards->group_size;
    bool is_ready = ++rewards->slots[group].group_submitted == rewards->group_size &&
                    has_sample(rewards, group);
    for (struct queue *queue = rewards->queues;
         is_ready && queue < rewards->queues + rewards->count; queue++)
        if (queue->scorer && queue->scorer->takes_groups && !queue->is_given)
            queue_call(queue, group);
    count_done(rewards, 1);
}

void rewards_submit(struct rewards *rewards, int64_t slot, const struct reward_input *input) {
    INVARIANT(slot >= 0 && slot < rewards->slot_count && !rewards->slots[slot].sample);
    json_t *sample = reward_describe(&rewards->context, input);
    pthread_mutex_lock(&rewards->lock);
    rewards->slots[slot].sample = sample;
    rewards->slots[slot].row = input->row;
    rewards->slots[slot - slot % rewards->group_size].row = input->row;
    for (int i = 0; i < rewards->count; i++) {
        struct queue *queue = &rewards->queues[i];
        const json_t *score = json_object_get(input->scores, rewards_name(rewards, i));
        if (score)
            store_score(rewards, slot, i, score);
        if (!queue->scorer || queue->is_given)
            continue;
        rewards->outstanding++;
        if (!queue->scorer->takes_groups)
            queue_call(queue, slot);
    }
    count_submitted(rewards, slot);
    pthread_mutex_unlock(&rewards->lock);
}

void rewards_skip(struct rewards *rewards, int64_t slot) {
    INVARIANT(slot >= 0 && slot < rewards->slot_count && !rewards->slots[slot].sample);
    pthread_mutex_lock(&rewards->lock);
    rewards->slots[slot].is_skipped = true;
    count_submitted(rewards, slot);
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
    if (!rewards->slots[slot].is_skipped)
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
