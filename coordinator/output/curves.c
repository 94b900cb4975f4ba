// Thins curves as they grow, by joining neighbouring points.
#include "coordinator/output/curves.h"

#include <string.h>

#include "coordinator/output/line.h"

enum { MAX_POINTS = 400 };

// The sums of up to `stride` values in a row, and of their steps.
struct point {
    double steps, values, count;
};

struct curve {
    char *name;
    double stride, latest;
    size_t count;
    struct point points[MAX_POINTS];
};

static struct curve *find_curve(struct curves *curves, const char *name) {
    for (size_t i = 0; i < curves->count; i++)
        if (strcmp(curves->items[i].name, name) == 0)
            return &curves->items[i];
    ARRAY_PUSH(curves, (struct curve){.name = text_copy(name), .stride = 1});
    return &curves->items[curves->count - 1];
}

static struct point joined(struct point a, struct point b) {
    return (struct point){a.steps + b.steps, a.values + b.values, a.count + b.count};
}

// A full curve joins its points in pairs.
static void curve_add(struct curve *curve, int64_t step, double value) {
    if (!curve->count || curve->points[curve->count - 1].count == curve->stride) {
        if (curve->count == MAX_POINTS) {
            curve->count /= 2;
            curve->stride *= 2;
            for (size_t i = 0; i < curve->count; i++)
                curve->points[i] = joined(curve->points[2 * i], curve->points[2 * i + 1]);
        }
        curve->points[curve->count++] = (struct point){0};
    }
    struct point *last = &curve->points[curve->count - 1];
    *last = joined(*last, (struct point){(double)step, value, 1});
    curve->latest = value;
}

struct visit {
    struct curves *curves;
    int64_t step;
};

static void add_figure(void *context, const char *name, double value) {
    const struct visit *visit = context;
    curve_add(find_curve(visit->curves, name), visit->step, value);
}

void curves_add(struct curves *curves, const char *prefix, json_t *line) {
    line_visit(line, prefix, add_figure, &(struct visit){curves, line_step(line)});
}

void curves_free(struct curves *curves) {
    for (size_t i = 0; i < curves->count; i++)
        free(curves->items[i].name);
    ARRAY_FREE(curves);
}

static json_t *curve_to_json(const struct curve *curve) {
    json_t *steps = json_array(), *values = json_array();
    for (const struct point *point = curve->points; point < curve->points + curve->count; point++) {
        json_array_append_new(steps, json_integer(llround(point->steps / point->count)));
        json_array_append_new(values, json_real(point->values / point->count));
    }
    return json_pack("{so so sf}", "steps", steps, "values", values, "latest", curve->latest);
}

static bool is_zero(const json_t *curve) {
    const json_t *values = json_object_get(curve, "values");
    for (size_t i = 0; i < json_array_size(values); i++)
        if (json_number_value(json_array_get(values, i)) != 0)
            return false;
    return true;
}

json_t *curves_to_json(const struct curves *curves) {
    // A job with no reference, or no critic, writes 0 for its figures. `sign` then is 0 throughout.
    static const struct {
        const char *name, *sign;
    } optional[] = {{"kl", "kl_coef"}, {"kl_coef", "kl_coef"}, {"value_loss", "value_loss"}};
    json_t *all = json_object();
    for (size_t i = 0; i < curves->count; i++)
        json_object_set_new(all, curves->items[i].name, curve_to_json(&curves->items[i]));
    for (size_t i = 0; i < COUNT_OF(optional); i++)
        if (is_zero(json_object_get(all, optional[i].sign)))
            json_object_del(all, optional[i].name);
    return all;
}
