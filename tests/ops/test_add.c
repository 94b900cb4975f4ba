// Sums and multiples of rows.
#include "tests/ops/rig.h"

static const struct add_case {
    int rows, width;
    float scale;
    bool alone, in_place;
} add_cases[] = {
    {0, 8, 1, .alone = false},       {1, 8, 1, .in_place = true},
    {37, 24, 0.22F, .alone = false}, {19, 2056, 34, .alone = true, .in_place = true},
    {700, 264, 0.1F, .alone = true},
};

static void run_add(struct rig *rig, const void *parameters) {
    const struct add_case *c = parameters;
    rig_label(rig, "%d rows of %d times %g", c->rows, c->width, c->scale);
    int64_t count = (int64_t)c->rows * c->width;
    void *addend = rig_random(rig, rig->dtype, count, 1);
    struct add_scaled op = {
        .rows = c->rows, .width = c->width, .addend = addend, .scale = c->scale};
    op.x = c->alone ? NULL : rig_random(rig, rig->dtype, count, 1);
    op.y = c->in_place ? addend : rig_garbage(rig, rig->dtype, count);
    rig->backend->add_scaled(rig->backend, &op);
    rig_result(rig, "y", op.y, rig->dtype, count, roundings(rig->dtype, 2));
}

ON_EACH_DEVICE(add) {
    check_cases(kind, CASES(run_add, add_cases));
}
