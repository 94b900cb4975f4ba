// Tells a leader that is busy from one that is cut off, and both from one that has gone.
#include "common/remote/uplink.h"

#include <stdio.h>
#include <sys/random.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/control/status.h"

static const double ABSENT_SECONDS = 5;

void uplink_init(struct uplink *uplink, const struct leader_location *leader) {
    *uplink = (struct uplink){.leader = leader, .reached = clock_now()};
}

// A job that holds its folder but has no rendezvous is between two starts.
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
    if (access(rendezvous.folder, X_OK) != 0) {
        error_set(error, "the job in %s is another user's", folder);
        return ABSENT;
    }
    snprintf(endpoint->text, sizeof endpoint->text, "%s", rendezvous.control);
    return PRESENT;
}

static enum presence look(const struct leader_location *leader, struct endpoint *endpoint,
                          struct error *error) {
    return leader->folder ? look_in_folder(leader->folder, endpoint, error)
                          : address_probe(&leader->address, endpoint, error);
}

static double timeout_for(const struct uplink *uplink, enum presence presence) {
    const struct leader_location *leader = uplink->leader;
    bool may_be_alive = presence != ABSENT && (uplink->answered || leader->folder);
    if (may_be_alive)
        return leader->away_seconds;
    return uplink->answered ? ABSENT_SECONDS : leader->first_seconds;
}

static enum outcome give_up(const struct uplink *uplink, double seconds, struct error *error) {
    if (uplink->answered) {
        error_context(error, "the job has been gone for %g seconds", seconds);
        error_hint(error, "once it runs again, run this command again");
        return OUTCOME_FAILED;
    }
    error_context(error, "found no job in %g seconds", seconds);
    if (uplink->leader->folder)
        error_hint(error,
                   "wait until the job has loaded its data and shown its plan; for a pipeline, "
                   "give the folder of the job in it that is running");
    else
        error_hint(error, "start the job first, and check its cluster.listen and any firewall");
    return OUTCOME_FAILED;
}

// Every call has a new name, so the leader cannot take it for an earlier one.
static struct process_id new_name(void) {
    int32_t bits[2];
    INVARIANT(getrandom(bits, sizeof bits, 0) == sizeof bits);
    return (struct process_id){.role = ROLE_REMOTE, .rank = bits[0], .incarnation = bits[1]};
}

enum outcome uplink_call(struct uplink *uplink, struct error *error) {
    const struct leader_location *leader = uplink->leader;
    struct endpoint endpoint;
    struct job_key key;
    enum presence presence = look(leader, &endpoint, error);
    if (presence == ABSENT && uplink->answered && leader->folder &&
        status_is_finished(leader->folder))
        return OUTCOME_FINISHED;
    if (presence == PRESENT && !leader->folder && !job_key_read(leader->key_file, &key, error)) {
        if (path_exists(leader->key_file))
            return OUTCOME_FAILED;
        presence = UNREACHABLE; // shared storage can take a while to show a new file
    } else if (presence == PRESENT) {
        error_set(error, "%s does not answer", endpoint.text);
    }
    double timeout = timeout_for(uplink, presence);
    if (clock_now() - uplink->reached > timeout)
        return give_up(uplink, timeout, error);
    if (presence != PRESENT)
        return OUTCOME_NONE;
    return channel_call(&uplink->channel, endpoint.text, leader->folder ? NULL : &key, new_name(),
                        leader->timeout_seconds, error)
               ? OUTCOME_CALLED
               : OUTCOME_FAILED;
}

enum receipt uplink_receive(struct uplink *uplink, struct message *message, bool *over,
                            struct error *error) {
    const struct leader_location *leader = uplink->leader;
    enum link link = channel_link(&uplink->channel);
    enum receipt receipt = channel_receive(&uplink->channel, NULL, message, error);
    if (link == LINK_UP || receipt != RECEIVED_NOTHING) {
        uplink->answered = true;
        uplink->reached = clock_now();
    }
    *over = receipt == RECEIVED_NOTHING && link > LINK_UP;
    struct endpoint endpoint;
    if (link != LINK_REFUSED || uplink->answered || leader->folder ||
        look(leader, &endpoint, error) != PRESENT)
        return receipt;
    error_set(error, "%s refused the key in %s, or is not a running job", endpoint.text,
              leader->key_file);
    error_hint(error, "check the address, and copy that job's key file");
    return RECEIVED_ERROR;
}
