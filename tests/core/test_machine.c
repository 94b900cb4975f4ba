// Visits every world that the state machine can reach on two ranks, over any number of cycles. Then
// does the same to mutants, which meson.build makes by altering one line of machine.c each.
#include <dlfcn.h>
#include <xxhash.h>

#include "common/base/memory.h"
#include "tests/core/world.h"
#include "tests/support/support.h"

enum { TABLE_SIZE = 1 << 20, LONGEST_CYCLE = 100 };

struct search {
    ARRAY(struct world) worlds; // in the order that they were found
    uint32_t *table;            // of their indexes plus one, by hash
};

static void remember(struct search *search, const struct world *world) {
    size_t slot = XXH3_64bits(world, sizeof *world) % TABLE_SIZE;
    for (; search->table[slot]; slot = (slot + 1) % TABLE_SIZE)
        if (memcmp(&search->worlds.items[search->table[slot] - 1], world, sizeof *world) == 0)
            return;
    INVARIANT(search->worlds.count < TABLE_SIZE / 2);
    ARRAY_PUSH(&search->worlds, *world);
    search->table[slot] = search->worlds.count;
}

// It must end with no help from a further death or a newcomer.
static void finish_cycle(struct trial *trial) {
    for (int steps = 0; trial->machine.state != CYCLE_IDLE && !trial->broken; steps++) {
        int move = 0;
        while (move < PROGRESS_MOVES && !world_move(trial, move))
            move++;
        if (move == PROGRESS_MOVES || steps == LONGEST_CYCLE)
            trial->broken = "the cycle cannot end";
    }
}

struct exploration {
    const char *broken;
    size_t worlds;
    unsigned states; // a bit for each that the policy was seen in
};

static struct exploration explore(struct machine_functions functions, int32_t degree) {
    struct search search = {.table = NEW(uint32_t, TABLE_SIZE)};
    struct trial trial = {.functions = functions, .degree = degree};
    unsigned states = 0;
    world_begin(&trial);
    remember(&search, &trial.world);
    for (size_t next = 0; next < search.worlds.count && !trial.broken; next++) {
        struct world world = search.worlds.items[next];
        world_load(&trial, &world);
        states |= 1U << functions.state(&trial.machine, POLICY);
        world_check(&trial);
        for (int move = 0; move < MOVES && !trial.broken; move++) {
            if (!world_move(&trial, move))
                continue;
            remember(&search, &trial.world);
            world_load(&trial, &world);
        }
        finish_cycle(&trial);
    }
    struct exploration found = {trial.broken, search.worlds.count, states};
    ARRAY_FREE(&search.worlds);
    free(search.table);
    return found;
}

Test(machine, keeps_every_rule_in_every_order_of_events) {
    for (int32_t degree = 1; degree <= RANKS; degree++) {
        struct exploration found =
            explore((struct machine_functions){machine_step, machine_state}, degree);
        cr_assert(!found.broken, "degree %d: %s", degree, found.broken);
        cr_assert_eq(found.states, (2U << STATE_UPDATING) - 1);
        cr_log_info("%zu worlds", found.worlds);
    }
}

static void assert_caught(const char *mutant, const char *rule, int32_t degree) {
    void *module = dlopen(build_path(formatted("tests/core/mutant_%s.so", mutant)), RTLD_NOW);
    cr_assert(module, "%s", dlerror());
    struct machine_functions functions = {dlsym(module, "machine_step"),
                                          dlsym(module, "machine_state")};
    const char *broken = explore(functions, degree).broken;
    cr_assert(broken, "it was not caught: does its line in meson.build still match machine.c?");
    cr_assert(strstr(broken, rule), "it was caught for another reason: %s", broken);
    dlclose(module);
}

#define MUTANT(name, rule)             \
    Test(mutant, name) {               \
        assert_caught(#name, rule, 1); \
    }

Test(mutant, grants_to_part_of_a_group) {
    assert_caught("grants_to_part_of_a_group", "part of a group", RANKS);
}

MUTANT(grants_early, "no cycle open")
MUTANT(grants_at_any_state, "no cycle open")
MUTANT(closes_early, "while a lease is out")
MUTANT(forgets_a_lease_at_any_death, "while a lease is out")
MUTANT(shows_a_release_early, "outside available")
MUTANT(commits_a_aborted_cycle, "unfinished gradient")
MUTANT(overlooks_a_death, "unfinished gradient")
MUTANT(overlooks_an_absence, "unfinished gradient")
MUTANT(admits_a_late_traind, "peers have begun")
MUTANT(commits_any_model, "refuses to close")
MUTANT(ends_early, "another version")
MUTANT(counts_only_the_policy, "another version")
MUTANT(stays_aborted, "update is lost")
MUTANT(ignores_cycle_ids, "repeated or stale")
MUTANT(reuses_cycle_ids, "repeated or stale")
MUTANT(waits_for_the_dead, "cannot end")
MUTANT(outlives_a_shardd, "after a shardd has died")
