// The learning-rate schedule that the training keys describe.
#include <math.h>

#include "coordinator/config/config.h"

static double between(double low, double share) {
    return low + (1 - low) * share;
}

double config_rate_factor(const struct config_training *training, int64_t steps_done) {
    double done = (double)steps_done;
    double end = (double)(training->schedule_steps ? training->schedule_steps : training->steps);
    double warmup = training->warmup_steps ? (double)training->warmup_steps
                                           : ceil(end * training->warmup_ratio);
    if (done < warmup) {
        double risen = training->warmup_type == WARMUP_LOG ? log(done + 1) / log(fmax(warmup, 2))
                                                           : done / warmup;
        return between(training->warmup_from, risen);
    }
    if (training->schedule == SCHEDULE_CONSTANT)
        return 1;
    double fallen = fmin((done - warmup) / fmax(end - warmup, 1), 1);
    double left = training->schedule == SCHEDULE_LINEAR ? 1 - fallen : (1 + cos(M_PI * fallen)) / 2;
    return between(training->decay_to, left);
}
