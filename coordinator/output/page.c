// Appends the data and the script to page.html.
#include "coordinator/output/page.h"

#include <string.h>

#include "common/base/file.h"

static const char page[] = {
#include "page.inc"
    0};
static const char data_marker[] = "@DATA@";

bool page_write(const char *path, const char *script, const json_t *data, struct error *error) {
    char *text = json_dumps(data, JSON_COMPACT | JSON_REAL_PRECISION(6));
    const char *marker = strstr(page, data_marker);
    INVARIANT(text && marker);

    // With no "<" in it, nothing in the data can end the element that holds it.
    struct buffer html = {0};
    buffer_append(&html, page, marker - page);
    for (char *rest = text; rest;) {
        const char *piece = strsep(&rest, "<");
        buffer_printf(&html, "%s%s", piece, rest ? "\\u003c" : marker + strlen(data_marker));
    }
    buffer_printf(&html, "<script>\n%s</script>\n", script);
    bool ok = file_write(path, html.data, html.bytes, error);
    buffer_free(&html);
    free(text);
    return ok;
}
