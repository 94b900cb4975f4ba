// Tables of models, shards, processes and memory, and who is waiting for whom.
#include "tools/inspection/job_view.h"

#include <string.h>

#include "common/terminal/terminal.h"
#include "tools/inspection/table.h"

static void bytes_cell(struct table *table, const json_t *bytes) {
    table_cell(table, "%s", bytes ? phrase_bytes(json_integer_value(bytes)).text : "-");
}

static void show_models(struct buffer *page, const json_t *models) {
    struct table table = table_new("MODEL,STATE,VERSION,LEASED TO");
    size_t i, j;
    json_t *model, *holder;
    json_array_foreach(models, i, model) {
        struct buffer leases = {0};
        json_array_foreach(json_object_get(model, "leases"), j, holder) {
            if (json_is_string(holder))
                buffer_printf(&leases, "%s%s", j ? ", " : "", json_string_value(holder));
        }
        table_cell(&table, "%s", text_of(model, "name"));
        table_cell(&table, "%s", text_of(model, "state"));
        table_cell(&table, "%lld", count_of(model, "version"));
        table_cell(&table, "%s", leases.data ? leases.data : "-");
        buffer_free(&leases);
    }
    table_finish(&table, page);
}

static void show_shards(struct buffer *page, const json_t *models) {
    struct table table = table_new("SHARD OF,RANK,PLACE,SIZE,GATHERED");
    size_t i, j;
    json_t *model, *shard;
    json_array_foreach(models, i, model) {
        json_array_foreach(json_object_get(model, "shards"), j, shard) {
            table_cell(&table, "%s", text_of(model, "name"));
            table_cell(&table, "%lld", count_of(shard, "rank"));
            table_cell(&table, "%s", text_of(shard, "place"));
            bytes_cell(&table, json_object_get(shard, "bytes"));
            bytes_cell(&table, json_object_get(shard, "gathered_bytes"));
        }
    }
    table_finish(&table, page);
}

static void show_memory(struct buffer *page, json_t *regions) {
    struct table table = table_new("MEMORY,ON EACH RANK");
    const char *name;
    json_t *bytes;
    json_object_foreach(regions, name, bytes) {
        if (!json_integer_value(bytes))
            continue;
        table_cell(&table, "%s", name);
        bytes_cell(&table, bytes);
    }
    table_finish(&table, page);
}

static bool has(const json_t *process, const char *key) {
    return json_is_string(json_object_get(process, key));
}

static bool is_in(const json_t *process, const char *condition) {
    return strcmp(text_of(process, "condition"), condition) == 0;
}

static double silent_seconds(const json_t *process) {
    return json_number_value(json_object_get(process, "silent_seconds"));
}

static bool is_silent(const json_t *process) {
    return silent_seconds(process) >= SILENCE_SECONDS || is_in(process, "suspended");
}

static void show_processes(struct buffer *page, const json_t *processes, bool running) {
    struct table table =
        table_new(running ? "PROCESS,PID,RESTARTS,RESIDENT,DOING" : "PROCESS,PID,RESTARTS");
    size_t i;
    json_t *process;
    json_array_foreach(processes, i, process) {
        table_cell(&table, "%s%s", text_of(process, "name"),
                   json_is_true(json_object_get(process, "attached")) ? " (attached)" : "");
        bool away = has(process, "host");
        table_cell(&table, "%lld%s%s", count_of(process, "pid"), away ? " on " : "",
                   away ? text_of(process, "host") : "");
        table_cell(&table, "%lld", count_of(process, "restarts"));
        if (!running)
            continue;
        bytes_cell(&table, json_object_get(process, "resident_bytes"));
        table_cell(&table, "%s", text_of(process, "activity"));
    }
    table_finish(&table, page);
}

// The coordinator waits for each worker that has work. An idle one that is silent may not have
// been able to say that it has some.
static void explain_coordinator(struct buffer *page, const json_t *status) {
    const json_t *processes = json_object_get(status, "processes");
    struct buffer awaited = {0};
    size_t i;
    json_t *process;
    json_array_foreach(processes, i, process) {
        if (has(process, "activity") || (i > 0 && is_silent(process)))
            buffer_printf(&awaited, "%s%s", awaited.bytes ? ", " : "", text_of(process, "name"));
    }
    if (!awaited.bytes && strcmp(text_of(status, "phase"), "reward") == 0)
        buffer_printf(&awaited, "the rewards");
    if (awaited.bytes && !is_silent(json_array_get(processes, 0)))
        page_line(page, "coordinator is waiting for %s", awaited.data);
    buffer_free(&awaited);
}

static void explain_process(struct buffer *page, const json_t *process) {
    const char *name = text_of(process, "name");
    if (is_in(process, "suspended"))
        page_line(page, "%s has stopped beating: it is suspended, and `kill -CONT %lld` wakes it",
                  name, count_of(process, "pid"));
    else if (is_silent(process) && has(process, "host"))
        page_line(page, "%s has not been heard from for at least %s: it is on %s", name,
                  phrase_duration(silent_seconds(process)).text, text_of(process, "host"));
    else if (is_silent(process) && is_in(process, "computing"))
        page_line(page, "%s has been computing without a beat for at least %s", name,
                  phrase_duration(silent_seconds(process)).text);
    else if (is_silent(process))
        page_line(page, "%s has stopped beating for at least %s: it is %s; see logs/%s.log", name,
                  phrase_duration(silent_seconds(process)).text, text_of(process, "condition"),
                  name);
    else if (has(process, "waiting_for"))
        page_line(page, "%s is waiting for %s", name, text_of(process, "waiting_for"));
}

static void show_waits(struct buffer *page, const json_t *status) {
    struct buffer lines = {0};
    size_t i;
    json_t *process;
    explain_coordinator(&lines, status);
    json_array_foreach(json_object_get(status, "processes"), i, process) {
        explain_process(&lines, process);
    }
    if (lines.bytes)
        buffer_printf(page, "\n%s", lines.data);
    buffer_free(&lines);
}

void job_view(struct buffer *page, const char *folder, json_t *status) {
    bool running = json_is_true(json_object_get(status, "running"));
    const char *phase = text_of(status, "phase");
    bool finished = strcmp(phase, "finished") == 0;
    page_line(page, "%s: %s, %lld of %lld steps done, %s%s", folder, text_of(status, "task"),
              count_of(status, "step"), count_of(status, "steps"),
              finished  ? ""
              : running ? "running, in phase "
                        : "not running; last recorded in phase ",
              phase);
    show_models(page, json_object_get(status, "models"));
    show_shards(page, json_object_get(status, "models"));
    show_memory(page, json_object_get(status, "region_bytes"));
    show_processes(page, json_object_get(status, "processes"), running);
    if (running)
        show_waits(page, status);
}
