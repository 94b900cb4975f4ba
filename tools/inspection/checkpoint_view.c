// Reads a checkpoint through, and lists its shards.
#include "tools/inspection/checkpoint_view.h"

#include "common/checkpoint/checkpoint.h"
#include "common/terminal/terminal.h"
#include "tools/inspection/table.h"

json_t *checkpoint_read_shards(const char *folder, struct error *error) {
    struct checkpoint *checkpoint = checkpoint_open(folder, error);
    if (!checkpoint)
        return NULL;
    json_t *shards = json_array();
    bool whole = true;
    for (int32_t i = 0; i < checkpoint->model_count; i++) {
        const struct saved_model *model = &checkpoint->models[i];
        for (int32_t rank = 0; rank < checkpoint->ranks; rank++) {
            struct shard shard = checkpoint_shard(checkpoint, model, rank);
            struct buffer fault = {0};
            struct error cause;
            if (!shard_read(&shard, 0, shard.values, NULL, &cause))
                terminal_escape(&fault, cause.message, true);
            whole &= !fault.data;
            json_array_append_new(shards,
                                  json_pack("{ss sI si sI ss?}", "model", model->name, "version",
                                            (json_int_t)model->version, "rank", rank, "bytes",
                                            (json_int_t)shard.values * (json_int_t)sizeof(float),
                                            "fault", fault.data));
            buffer_free(&fault);
        }
    }
    checkpoint_close(checkpoint);
    return json_pack("{sb so}", "whole", whole, "shards", shards);
}

void checkpoint_view(struct buffer *page, const char *folder, json_t *contents) {
    bool whole = json_is_true(json_object_get(contents, "whole"));
    page_line(page, "%s: a %s checkpoint", folder, whole ? "whole" : "damaged");
    struct table table = table_new("SHARD OF,VERSION,RANK,SIZE,DIGESTS");
    size_t i;
    json_t *shard;
    json_array_foreach(json_object_get(contents, "shards"), i, shard) {
        const char *fault = json_string_value(json_object_get(shard, "fault"));
        table_cell(&table, "%s", text_of(shard, "model"));
        table_cell(&table, "%lld", count_of(shard, "version"));
        table_cell(&table, "%lld", count_of(shard, "rank"));
        table_cell(&table, "%s", phrase_bytes(count_of(shard, "bytes")).text);
        table_cell(&table, "%s", fault ? fault : "hold");
    }
    table_finish(&table, page);
}
