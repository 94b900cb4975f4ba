// The experts' linear maps and their gradients as grouped products, each sent the fastest way.
#include "cuda/experts/experts.cuh"

#include "cuda/experts/products.cuh"

namespace {

void multiply(cuda_context *context, const grouped_product &product) {
    if (!context->hopper || product.columns <= NARROW_WIDTH || product.terms[0].x.width == 0)
        product_portable(context, product);
    else if (has_few_places(product.routing) && !product.transposed)
        product_decode_hopper(context, product);
    else
        product_hopper(context, product);
}

// Makes the x of the product's second term from that of its first, and then the product.
void multiply_adapted(cuda_context *context, const grouped_product &product, const void *matrices,
                      float scale) {
    const place_array &low_rank = product.terms[1].x;
    if (low_rank.width)
        product_portable(context, {.routing = product.routing,
                                   .columns = low_rank.width,
                                   .terms = {{product.terms[0].x, matrices}},
                                   .transposed = product.transposed,
                                   .scale = scale,
                                   .y = const_cast<void *>(low_rank.data)});
    if (product.y || product.activated)
        multiply(context, product);
}

void add_gradient(cuda_context *context, const grouped_outer_product &product) {
    if (!product.sums)
        return;
    if (context->hopper && smaller(product.left.width, product.right.width) > NARROW_WIDTH)
        outer_product_hopper(context, product);
    else
        outer_product_portable(context, product);
}

void cuda_grouped_linear(backend *base, const grouped_linear *op) {
    const grouped_adapter &adapter = op->adapter;
    multiply_adapted(cuda_of(base),
                     {.routing = op->routing,
                      .columns = op->outputs,
                      .terms = {{{op->x, op->inputs, op->x_by_row}, op->weight},
                                {{adapter.low_rank, adapter.rank}, adapter.b}},
                      .scale = 1,
                      .y = op->y,
                      .activated = op->activated},
                     adapter.a, adapter.scale);
}

void cuda_grouped_linear_backward(backend *base, const grouped_linear_backward *op) {
    cuda_context *context = cuda_of(base);
    const grouped_adapter &adapter = op->adapter;
    place_array x = {op->x, op->inputs, op->x_by_row}, dy = {op->dy, op->outputs, op->dy_by_row};
    place_array d_low_rank = {adapter.d_low_rank, adapter.rank};
    multiply_adapted(context,
                     {.routing = op->routing,
                      .columns = op->inputs,
                      .terms = {{dy, op->weight}, {d_low_rank, adapter.a}},
                      .transposed = true,
                      .scale = 1,
                      .y = op->dx},
                     adapter.b, adapter.scale);
    add_gradient(context, {op->routing, dy, x, op->d_weight});
    add_gradient(context, {op->routing, dy, {adapter.low_rank, adapter.rank}, adapter.d_b});
    add_gradient(context, {op->routing, d_low_rank, x, adapter.d_a});
}

} // namespace

void cuda_install_experts(backend *table) {
    table->route = cuda_route;
    table->route_backward = cuda_route_backward;
    table->grouped_linear = cuda_grouped_linear;
    table->grouped_linear_backward = cuda_grouped_linear_backward;
    table->grouped_activate_backward = cuda_grouped_activate_backward;
    table->combine = cuda_combine;
    table->combine_backward = cuda_combine_backward;
}
