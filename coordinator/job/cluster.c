// Settles the `cluster` keys, and starts a node as the leader or as a remote.
#include "coordinator/job/cluster.h"

#include <stdio.h>
#include <string.h>

#include "common/control/status.h"
#include "common/remote/remote.h"
#include "common/terminal/terminal.h"
#include "coordinator/engine/engine.h"
#include "coordinator/setup/hardware.h"
#include "coordinator/setup/launcher.h"

static bool same_text(const char *a, const char *b) {
    return a && b ? strcmp(a, b) == 0 : a == b;
}

// Connections outlast a job, so what makes them is the whole pipeline's.
static bool check_pipeline(const struct config_jobs *jobs, struct error *error) {
    const struct config_cluster *first = &jobs->items[0].cluster;
    for (size_t i = 1; i < jobs->count; i++) {
        const struct config_cluster *other = &jobs->items[i].cluster;
        if (other->nodes == first->nodes && other->node == first->node &&
            same_text(other->leader, first->leader) && same_text(other->listen, first->listen) &&
            same_text(other->key_file, first->key_file))
            continue;
        error_set(error,
                  "job \"%s\": cluster.nodes, node, leader, listen or key_file is not that "
                  "of the first job",
                  jobs->items[i].name);
        return error_hint(error, "set them once, outside the pipeline");
    }
    return true;
}

static bool read_address(const char *key, const char *text, struct address *address,
                         struct error *error) {
    *address = (struct address){.port = NONE};
    return !text || address_parse(text, address, error) || error_context(error, "cluster.%s", key);
}

// Each of the two addresses stands in for what the other leaves out, and the launcher's for both.
static bool settle_addresses(struct cluster *cluster, const struct launch *launch,
                             struct error *error) {
    struct address *leader = &cluster->leader, *listen = &cluster->listen;
    if (leader->port == NONE)
        leader->port = listen->port == NONE ? launch->leader.port : listen->port;
    if (listen->port == NONE)
        listen->port = leader->port;
    if (cluster->nodes == 1)
        return true;
    bool anywhere = !strcmp(listen->host, "*") || !strcmp(listen->host, "0.0.0.0") ||
                    !strcmp(listen->host, "::");
    if (!leader->host[0])
        memcpy(leader->host, listen->host[0] && !anywhere ? listen->host : launch->leader.host,
               sizeof leader->host);
    if (!listen->host[0])
        memcpy(listen->host, leader->host, sizeof listen->host);
    if (cluster->node == 0 ? listen->host[0] && listen->port : leader->host[0] && leader->port)
        return true;
    error_set(error, "cluster.leader is missing, and the job has %d nodes", cluster->nodes);
    return error_hint(error,
                      "set it to the address of node 0, such as \"tcp://10.0.0.1:29400\"; or "
                      "start the job with srun or torchrun");
}

static bool check_node(const struct cluster *cluster, const struct launch *launch,
                       struct error *error) {
    if (cluster->nodes > 1 && launch->local_task > 0)
        return launcher_refuse_tasks(error);
    if (cluster->node == NONE) {
        error_set(error, "cluster.node is missing, and the job has %d nodes", cluster->nodes);
        return error_hint(error, "add --set cluster.node=N on each host, counting from 0; or start "
                                 "the job with srun or torchrun");
    }
    if (cluster->node < cluster->nodes)
        return true;
    error_set(error, "cluster.node is %d, and cluster.nodes is %d", cluster->node, cluster->nodes);
    return error_hint(error, "nodes are counted from 0");
}

bool cluster_settle(struct cluster *cluster, struct config_jobs *jobs, bool only_plan,
                    struct error *error) {
    const struct config_cluster *keys = &jobs->items[0].cluster;
    struct launch launch;
    if (!check_pipeline(jobs, error) || !launcher_read(&launch, error) ||
        !read_address("leader", keys->leader, &cluster->leader, error) ||
        !read_address("listen", keys->listen, &cluster->listen, error))
        return false;
    cluster->nodes = keys->nodes == CONFIG_AUTO ? launch.nodes : (int32_t)keys->nodes;
    cluster->node = keys->node != CONFIG_AUTO ? (int32_t)keys->node
                    : cluster->nodes == 1     ? 0
                                              : launch.node;
    cluster->timeout_seconds = keys->timeout_seconds;
    if (keys->key_file)
        snprintf(cluster->key_file, sizeof cluster->key_file, "%s", keys->key_file);
    else
        snprintf(cluster->key_file, sizeof cluster->key_file, "%s/job.key", jobs->output_dir);
    cluster->devices = (struct device_range){0};
    for (size_t i = 0; i < jobs->count; i++) {
        jobs->items[i].cluster.nodes = cluster->nodes;
        cluster->devices.count =
            (int32_t)larger(cluster->devices.count, hardware_devices(&jobs->items[i]).count);
    }
    return only_plan ||
           (check_node(cluster, &launch, error) && settle_addresses(cluster, &launch, error));
}

bool cluster_lead(const struct cluster *cluster, const struct config_jobs *jobs,
                  struct remotes *remotes, struct error *error) {
    *remotes = (struct remotes){.nodes = cluster->nodes};
    for (const struct config *job = jobs->items; job < jobs->items + jobs->count; job++) {
        if (!status_check_free(job->output_dir, error)) // or else its port would get the blame
            return launcher_explain_busy(job->output_dir, error);
        remotes->wanted |=
            task_is_rl(job->task) || job->task == TASK_GENERATE || job->task == TASK_SERVE;
    }
    if (!cluster->listen.host[0])
        return true;
    struct job_key key;
    struct endpoint endpoint;
    bool loopback;
    if (!job_key_provide(cluster->key_file, &key, error))
        return error_context(error, "cluster.key_file");
    if (!address_to_listen(&cluster->listen, &endpoint, &loopback, error) ||
        !channel_listen(&remotes->listener, endpoint.text, &key, error)) {
        error_context(error, "cluster.listen");
        return error_hint(error, "give an address of this host and a free port, such as "
                                 "\"tcp://*:29401\"");
    }
    remotes->networked = !loopback;
    char *bound = channel_endpoint(&remotes->listener);
    terminal_line("listening at %s, for holders of %s", bound, cluster->key_file);
    free(bound);
    return true;
}

int cluster_follow(const struct cluster *cluster, struct error *error) {
    double timeout = NODE_TIMEOUTS * cluster->timeout_seconds;
    struct remote_options options = {.leader = {.address = cluster->leader,
                                                .key_file = cluster->key_file,
                                                .timeout_seconds = cluster->timeout_seconds,
                                                .first_seconds = timeout,
                                                .away_seconds = timeout},
                                     .node = cluster->node,
                                     .nodes = cluster->nodes,
                                     .devices = cluster->devices};
    int status = remote_run(&options, error);
    if (status != EXIT_SUCCESS)
        error_context(error, "node %d", cluster->node);
    return status;
}
