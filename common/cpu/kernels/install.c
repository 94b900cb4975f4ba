// Puts one level's kernels in the table.
#include "common/cpu/kernels/kernels.h"

void AT_LEVEL(cpu_install)(struct backend *backend) {
    AT_LEVEL(install_add)(backend);
    AT_LEVEL(install_rows)(backend);
    AT_LEVEL(install_norm)(backend);
    AT_LEVEL(install_activation)(backend);
    AT_LEVEL(install_linear)(backend);
    AT_LEVEL(install_nf4)(backend);
    AT_LEVEL(install_attention)(backend);
    AT_LEVEL(install_routing)(backend);
    AT_LEVEL(install_grouped)(backend);
    AT_LEVEL(install_delta)(backend);
    AT_LEVEL(install_delta_backward)(backend);
    AT_LEVEL(install_tokens)(backend);
    AT_LEVEL(install_flat)(backend);
}
