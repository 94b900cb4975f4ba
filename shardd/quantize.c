// Quantises and dequantises a unit, a tensor at a time.
#include "shardd/quantize.h"

#include "common/base/number.h"

void unit_quantize(struct backend *backend, struct laid_unit to, struct laid_unit from) {
    for (enum tensor_id id = 0; id < TENSOR_COUNT; id++) {
        struct tensor tensor = to.layout->tensors[id];
        const float *values = tensor_weights(from.layout->tensors[id], from.data);
        int64_t count = tensor_elements(tensor);
        if (tensor.quantized)
            backend->quantize(backend,
                              &(struct quantize){count, values, tensor_nf4(tensor, to.data)});
        else if (count)
            backend->convert(backend, to.data + tensor.offset, tensor.format, values, DTYPE_FP32,
                             round_up(count, TENSOR_ALIGNMENT));
    }
}

void unit_dequantize(struct backend *backend, struct laid_unit to, struct laid_unit from) {
    for (enum tensor_id id = 0; id < TENSOR_COUNT; id++) {
        struct tensor tensor = from.layout->tensors[id];
        char *values = to.data + to.layout->tensors[id].offset;
        int64_t count = tensor_elements(tensor);
        if (tensor.quantized)
            backend->dequantize(backend,
                                &(struct dequantize){count, tensor_nf4(tensor, from.data), values});
        else if (count)
            backend->copy(backend, LANE_COMPUTE, values, from.data + tensor.offset,
                          tensor_bytes(tensor));
    }
}
