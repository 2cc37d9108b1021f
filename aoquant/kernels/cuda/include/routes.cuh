// The slots of an MoE block sorted by expert, as moe_sort.cu writes them and gemm.cu reads them:
//
//   routes:  | the number of m-blocks | args.max_m_blocks m-blocks | the slots, sorted by expert |
#pragma once
#include "ptx.cuh"

// Up to BLOCK_M sorted slots that chose the same expert. Expert number `num_experts` stands for none.
struct alignas(16) MBlock { int expert, first, count, unused; };
INLINE MBlock* m_blocks(const Args& args) { return (MBlock*)args.routes + 1; }
INLINE int* sorted_slots(const Args& args) { return (int*)(m_blocks(args) + args.max_m_blocks); }
