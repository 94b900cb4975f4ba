// Encodes `Event` protocol buffers, and frames them as TFRecords.
#include "coordinator/output/tensorboard.h"

#include <string.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "coordinator/output/line.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are written as they lie");

// A field's key is its number in TensorBoard's event.proto or summary.proto, and its wire type.
enum wire { VARINT = 0, FIXED64 = 1, BYTES = 2, FIXED32 = 5 };
enum key {
    EVENT_WALL_TIME = 1 << 3 | FIXED64,
    EVENT_STEP = 2 << 3 | VARINT,
    EVENT_FILE_VERSION = 3 << 3 | BYTES,
    EVENT_SUMMARY = 5 << 3 | BYTES,
    EVENT_SESSION_LOG = 7 << 3 | BYTES,
    SUMMARY_VALUE = 1 << 3 | BYTES,
    VALUE_TAG = 1 << 3 | BYTES,
    VALUE_SIMPLE = 2 << 3 | FIXED32,
    SESSION_STATUS = 1 << 3 | VARINT,
};
enum { STATUS_START = 1 };

static void put_varint(struct buffer *message, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        buffer_append(message, &(uint8_t){value | 0x80}, 1);
    buffer_append(message, &(uint8_t){value}, 1);
}

static void put_field(struct buffer *message, enum key key, const void *data, size_t bytes) {
    put_varint(message, key);
    if ((key & 7) == BYTES)
        put_varint(message, bytes);
    buffer_append(message, data, bytes);
}

// CRC-32C, rotated and offset as TFRecord stores it.
static uint32_t masked_crc(const void *data, size_t bytes) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < bytes; i++) {
        crc ^= ((const uint8_t *)data)[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (0x82f63b78 & -(crc & 1));
    }
    crc = ~crc;
    return (crc >> 15 | crc << 17) + 0xa282ead8;
}

static bool write_checked(FILE *file, const void *data, size_t bytes) {
    uint32_t crc = masked_crc(data, bytes);
    return fwrite(data, bytes, 1, file) == 1 && fwrite(&crc, sizeof crc, 1, file) == 1;
}

static bool write_event(FILE *file, int64_t step, enum key key, const void *data, size_t bytes) {
    struct buffer event = {0};
    put_field(&event, EVENT_WALL_TIME, &(double){clock_wall()}, sizeof(double));
    put_varint(&event, EVENT_STEP);
    put_varint(&event, step);
    put_field(&event, key, data, bytes);
    bool ok = write_checked(file, &(uint64_t){event.bytes}, sizeof(uint64_t)) &&
              write_checked(file, event.data, event.bytes) && fflush(file) == 0;
    buffer_free(&event);
    return ok;
}

FILE *tensorboard_open(const char *output_dir, int64_t first_step, struct error *error) {
    static const char version[] = "brain.Event:2";
    static const uint8_t start[] = {SESSION_STATUS, STATUS_START};
    char *folder = path_join(output_dir, "tensorboard");
    // Files are read in the order of their names.
    char *path = text_format("%s/events.out.tfevents.%.6f.baton", folder, clock_wall());
    FILE *file = NULL;
    if (folder_make(folder, error)) {
        file = fopen(path, "wbe");
        if (!file || !write_event(file, 0, EVENT_FILE_VERSION, version, strlen(version)) ||
            !write_event(file, first_step, EVENT_SESSION_LOG, start, sizeof start)) {
            error_system(error, "cannot write %s", path);
            if (file)
                fclose(file);
            file = NULL;
        }
    }
    free(path);
    free(folder);
    return file;
}

struct scalars {
    struct buffer summary, value;
};

static void put_scalar(void *context, const char *name, double number) {
    struct scalars *scalars = context;
    scalars->value.bytes = 0;
    put_field(&scalars->value, VALUE_TAG, name, strlen(name));
    put_field(&scalars->value, VALUE_SIMPLE, &(float){(float)number}, sizeof(float));
    put_field(&scalars->summary, SUMMARY_VALUE, scalars->value.data, scalars->value.bytes);
}

bool tensorboard_write(FILE *file, const char *prefix, json_t *line) {
    struct scalars scalars = {0};
    line_visit_tags(line, prefix, put_scalar, &scalars);
    bool ok = !scalars.summary.bytes || write_event(file, line_step(line), EVENT_SUMMARY,
                                                    scalars.summary.data, scalars.summary.bytes);
    buffer_free(&scalars.summary);
    buffer_free(&scalars.value);
    return ok;
}
