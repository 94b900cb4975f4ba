// Reads the command line of `gend --attach`, and becomes a remote.
#include "gend/attach.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>

#include "common/base/file.h"
#include "common/remote/remote.h"

static const char usage[] =
    "usage: gend --attach OUTPUT_DIR [--device N]\n"
    "       gend --attach tcp://HOST:PORT --key FILE [--device N]\n"
    "\n"
    "Generates samples for a running Baton job, until the job ends or this is stopped. The job's\n"
    "result is the same with and without it.\n"
    "\n"
    "  --attach WHERE  the output_dir of a job on this host, or the cluster.listen of one\n"
    "  --key FILE      a copy of the job's key file, job.key in its output_dir\n"
    "  --device N      the GPU to use; 0 unless given\n"
    "  --version\n";

static const double FIRST_SECONDS = 5, AWAY_SECONDS = 600, TIMEOUT_SECONDS = 10;

static bool read_device(const char *text, int32_t *device, struct error *error) {
    char digits[5], more;
    if (sscanf(text, "%4[0-9]%c", digits, &more) == 1) {
        *device = atoi(digits);
        return true;
    }
    error_set(error, "--device: \"%s\" is not the number of a GPU", text);
    return error_hint(error, "write --device 0 for the first");
}

static bool read_place(const char *place, struct leader_location *leader, struct error *error) {
    if (path_is_folder(place) || !strchr(place, ':')) {
        leader->folder = place;
        return true;
    }
    if (!address_parse(place, &leader->address, error))
        return error_context(error, "--attach");
    if (leader->address.port <= 0 || !leader->key_file) {
        error_set(error, "--attach %s needs a port and --key", place);
        return error_hint(error, "write gend --attach tcp://HOST:PORT --key FILE, with a copy of "
                                 "job.key from the job's output_dir");
    }
    return true;
}

int attach_main(int argc, char **argv) {
    static const struct option flags[] = {
        {"attach", required_argument, NULL, 'a'}, {"key", required_argument, NULL, 'k'},
        {"device", required_argument, NULL, 'd'}, {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},      {0}};
    struct remote_options options = {.devices.count = 1,
                                     .leader = {.timeout_seconds = TIMEOUT_SECONDS,
                                                .first_seconds = FIRST_SECONDS,
                                                .away_seconds = AWAY_SECONDS},
                                     .node = NONE,
                                     .nodes = NONE};
    const char *place = NULL, *device = "0";
    for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
        switch (flag) {
        case 'a':
            place = optarg;
            break;
        case 'k':
            options.leader.key_file = optarg;
            break;
        case 'd':
            device = optarg;
            break;
        case 'h':
        case 'v':
            fputs(flag == 'h' ? usage : "gend (Baton) " BATON_VERSION "\n", stdout);
            return EXIT_SUCCESS;
        default:
            fputs(usage, stderr);
            return EXIT_BAD_INPUT;
        }
    }
    if (!place || optind != argc) {
        fputs(usage, stderr);
        return EXIT_BAD_INPUT;
    }

    struct error error;
    int status = EXIT_BAD_INPUT;
    if (read_device(device, &options.devices.first, &error) &&
        read_place(place, &options.leader, &error) &&
        (options.leader.folder ||
         job_key_read(options.leader.key_file, &(struct job_key){0}, &error)))
        status = remote_run(&options, &error);
    if (status == EXIT_SUCCESS)
        fputs("the job has finished\n", stderr);
    else
        error_print(&error);
    return status;
}
