// Today's build has every key, default, flag, output field and fault point of every release.
#include "tests/releases/release.h"

Test(interface, all_that_a_release_had_is_still_there) {
    struct job *probe = program_new("interface", source_path("tests/releases/interface.py"));
    const char *today = formatted("\n%s", job_stdout(job_run(job_argument(probe, build_path("")))));

    struct paths releases = stored_releases();
    for (size_t i = 0; i < releases.count; i++) {
        const char *line = file_text(formatted("%s/interface.txt", releases.items[i]));
        cr_assert(strchr(line, '\n'), "%s has no interface.txt", releases.items[i]);
        for (const char *end; (end = strchr(line, '\n')); line = end + 1) {
            const char *fact = formatted("%.*s", (int)(end - line), line);
            // A field that was only ever null has no type in the list, and may have gained one.
            cr_expect(strstr(today, formatted("\n%s\n", fact)) ||
                          strstr(today, formatted("\n%s is ", fact)),
                      "this held in %s, and no longer does: %s", last_name(releases.items[i]),
                      fact);
        }
    }
}
