// Every kernel, as one module. Each takes one struct, which has a twin in the Rust code that launches it.

#include "arrays.cu"
#include "attention_decode.cu"
#include "attention_prefill.cu"
#include "convolution.cu"
#include "copy.cu"
#include "delta_decode.cu"
#include "delta_prepare.cu"
#include "delta_rows.cu"
#include "delta_scan.cu"
#include "encoders.cu"
#include "experts_direct.cu"
#include "experts_sorted.cu"
#include "expression.cu"
#include "indexer.cu"
#include "matmul.cu"
#include "matmul_exact.cu"
#include "matvec.cu"
#include "matvec_batch.cu"
#include "norms.cu"
#include "repack.cu"
#include "repack_extended.cu"
#include "rows.cu"
#include "sample.cu"
#include "streams.cu"

#if HOPPER
#include "attention_pairs.cu"
#endif

#if __CUDA_ARCH__ >= 800
#include "training_attention.cu"
#include "training_loss.cu"
#include "training_product.cu"
#include "training_rows.cu"
#endif
