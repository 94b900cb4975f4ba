// Tells a leader that is busy from one that is cut off, and both from one that has gone.
#include "common/outpost/uplink.h"

#include <stdio.h>
#include <sys/random.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/control/status.h"

static const double ABSENT_SECONDS = 5;

void uplink_init(struct uplink *uplink, const struct whereabouts *leader) {
    *uplink = (struct uplink){.leader = leader, .reached = clock_now()};
}

// A job that holds its folder but has no meeting place is between two starts.
static enum presence look_in_folder(const char *folder, struct endpoint *endpoint,
                                    struct error *error) {
    struct rendezvous rendezvous;
    if (!status_is_running(folder)) {
        error_set(error, "no job is running in %s", folder);
        return ABSENT;
    }
    if (!status_find_rendezvous(folder, &rendezvous) || !path_exists(rendezvous.folder)) {
        error_set(error, "the job in %s is still starting, or runs on another host", folder);
        return UNREACHABLE;
    }
    snprintf(endpoint->text, sizeof endpoint->text, "%s", rendezvous.control);
    return PRESENT;
}

static enum presence look(const struct whereabouts *leader, struct endpoint *endpoint,
                          struct error *error) {
    return leader->folder ? look_in_folder(leader->folder, endpoint, error)
                          : address_probe(&leader->address, endpoint, error);
}

static enum outcome despair(const struct uplink *uplink, enum presence presence,
                            struct error *error) {
    const struct whereabouts *leader = uplink->leader;
    double patience = presence == ABSENT ? ABSENT_SECONDS : leader->away_seconds;
    if (!uplink->answered && (presence == ABSENT || !leader->folder))
        patience = leader->first_seconds;
    if (leader->folder && presence == ABSENT && uplink->answered &&
        status_is_finished(leader->folder))
        return OUTCOME_FINISHED;
    if (clock_now() - uplink->reached < patience)
        return OUTCOME_NONE;
    error_context(error,
                  uplink->answered ? "the job has been gone for %g seconds"
                                   : "found no job in %g seconds",
                  patience);
    if (uplink->answered)
        error_hint(error, "once it runs again, run this command again");
    else if (leader->folder)
        error_hint(error, "give the output_dir of a job that is running on this host");
    else
        error_hint(error, "start the job first, and check its cluster.listen and any firewall");
    return OUTCOME_FAILED;
}

// Every call has a new name, so the leader cannot take it for an earlier one.
static struct process_id new_name(void) {
    int32_t bits[2];
    INVARIANT(getrandom(bits, sizeof bits, 0) == sizeof bits);
    return (struct process_id){.role = ROLE_OUTPOST, .rank = bits[0], .incarnation = bits[1]};
}

enum outcome uplink_call(struct uplink *uplink, struct error *error) {
    const struct whereabouts *leader = uplink->leader;
    struct endpoint endpoint;
    enum presence presence = look(leader, &endpoint, error);
    if (presence != PRESENT)
        return despair(uplink, presence, error);
    if (uplink->answered && clock_now() - uplink->reached > leader->away_seconds) {
        error_set(error, "%s no longer lets this key in", endpoint.text);
        return despair(uplink, UNREACHABLE, error);
    }
    struct job_key key;
    if (!leader->folder && !job_key_read(leader->key_file, &key, error)) {
        // Shared storage can take a while to show a new file.
        bool late =
            !path_exists(leader->key_file) && clock_now() - uplink->reached < leader->first_seconds;
        return late ? OUTCOME_NONE : OUTCOME_FAILED;
    }
    uplink->heard = clock_now();
    return channel_call(&uplink->channel, endpoint.text, leader->folder ? NULL : &key, new_name(),
                        error)
               ? OUTCOME_CALLED
               : OUTCOME_FAILED;
}

enum receipt uplink_receive(struct uplink *uplink, double timeout_seconds, struct message *message,
                            bool *over, struct error *error) {
    const struct whereabouts *leader = uplink->leader;
    struct endpoint endpoint;
    enum link link = channel_link(&uplink->channel);
    enum receipt receipt = channel_receive(&uplink->channel, NULL, message, error);
    uplink->answered |= link == LINK_UP || receipt != RECEIVED_NOTHING;
    if (link == LINK_UP)
        uplink->reached = clock_now();
    if (receipt != RECEIVED_NOTHING) {
        uplink->heard = clock_now();
    } else if (link == LINK_REFUSED && !uplink->answered && !leader->folder &&
               look(leader, &endpoint, error) == PRESENT) {
        error_set(error, "%s refused the key in %s", endpoint.text, leader->key_file);
        error_hint(error, "check the address, and copy that job's key file");
        return RECEIVED_ERROR;
    } else if (link > LINK_UP) {
        *over = true;
    } else if (clock_now() - uplink->heard > timeout_seconds) {
        *over = look(leader, &endpoint, error) != PRESENT;
        uplink->heard = clock_now();
    }
    return receipt;
}
