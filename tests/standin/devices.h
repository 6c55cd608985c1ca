#pragma once

namespace standin {

// The selected GPU's number within its host, whatever CUDA_VISIBLE_DEVICES hides.
int current_gpu();

}  // namespace standin
